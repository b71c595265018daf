// Computes the whole page from the report's facts and the reader's boxes, at every edit.

function update() {
  const settings = readSettings();
  const edited = Object.keys(settings.edits);
  const rankings = model.sections.map((given, index) => {
    const [box, section] = all(`[data-section="${index}"]`);
    const trials = ranked(given, settings);
    const answer = { ...answerOf(trials, settings), ...(edited.length ? {} : given.answer) };
    showAnswer(box, section, answer);
    showLeader(section.querySelector(".leader"), answer.lead);
    showTables(section, trials);
    showCharts(index, trials, settings);
    if (model.sections.length === 1) setText(document.querySelector("form output"), answer.sentence);
    return trials;
  });
  showGains(rankings.flat());
  setText(document.querySelector(".question"), questionOf(settings));
  showCommand(commandOf(settings));
  const states = {
    live: true,
    edits: Object.keys(typedTexts()).length > 0,
    "own-slo": edited.some((name) => name in model.limits),
    "own-traffic": settings.traffic !== model.traffic,
    "own-prices": !rankings.flat().some(({ bill }) => bill.isExample),
    priced: !document.querySelector("section[data-section]:not(.priced)"),
  };
  for (const [name, holds] of Object.entries(states)) document.body.classList.toggle(name, holds);
  keepEdits();
  drawSoon();
}

function reveal(id) {
  const target = document.getElementById(id);
  for (let box = target?.closest("details"); box; box = box.parentElement.closest("details")) box.open = true;
}

const ACTIONS = {
  save: saveCopy,
  print: () => drawAll().then(() => print()),
  undo() {
    fill({});
    update();
  },
  unfold: (button) => button.previousElementSibling.classList.remove("folded"),
};

addEventListener("click", ({ target }) => {
  ACTIONS[target.dataset.action]?.(target);
  reveal(target.closest("a")?.hash?.slice(1));
});
addEventListener("input", update);
addEventListener("submit", (event) => event.preventDefault());
addEventListener("beforeprint", unfoldForPrinting);
restoreEdits();
update();
watchCharts();
reveal(location.hash.slice(1));
