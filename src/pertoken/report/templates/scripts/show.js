// Writes a ranking and its answer into the page. It touches only what changed, to keep typing quick.

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// For each trial's number, its rows in the tables and its cells in the tables of models.
const places = new Map();
for (const place of all("[data-trial]")) {
  const number = Number(place.dataset.trial);
  const cells = place.dataset.key ? [place] : all("[data-key]", place);
  const entry = { place, cells: cells.map((cell) => [cell.dataset.key, cell]), badge: place.querySelector(".standing") };
  places.set(number, [...(places.get(number) ?? []), entry]);
}

function showStanding(holder, badge, standing) {
  if (holder.dataset.standing !== standing) holder.dataset.standing = standing;
  setText(badge, standing);
}

function showTables(section, trials) {
  const bodies = new Map();
  for (const trial of trials) {
    for (const { place, cells, badge } of places.get(trial.facts.number)) {
      for (const [key, cell] of cells) if (key in trial.row) setText(cell, figureText(key, trial.row[key]));
      if (!badge) continue;
      showStanding(place, badge, trial.standing);
      place.classList.toggle("unsized", !trial.sized);
      bodies.set(place.parentElement, [...(bodies.get(place.parentElement) ?? []), place]);
    }
  }
  for (const [body, rows] of bodies) {
    if (rows.some((row, index) => row !== body.children[index])) body.append(...rows);
  }
  section.classList.toggle("sized", trials[0].sized);
  section.classList.toggle("priced", trials.every(({ facts, bill }) => (facts.hosted || bill.fixed !== null) && bill.charges.every(({ rent }) => rent !== null)));
}

function showLeader(card, lead) {
  card.hidden = !lead;
  if (!lead) return;
  for (const cell of all("[data-lead]", card)) {
    const key = cell.dataset.lead;
    const text = key in lead.row ? figureText(key, lead.row[key]) : lead.facts.texts[key];
    setText(cell, text);
    if (cell.matches("dd")) cell.parentElement.hidden = text === UNKNOWN;
  }
  showStanding(card, card.querySelector(".standing"), lead.standing);
}

// Each finding's code links to the finding. One of the lead's own warnings is explained in place.
function linked(text, section, warnings) {
  const ids = new Map(all(".finding", section).map(({ dataset, id }) => [dataset.code, id]));
  return text.split(/(`.+?`|[\w-]+)/).map((word) => {
    if (/^`.+`$/.test(word)) return element("code", {}, word.slice(1, -1));
    if (!ids.has(word)) return word;
    const link = element("a", { href: `#${ids.get(word)}` }, word);
    if (word in warnings) link.dataset.explanation = warnings[word];
    return link;
  });
}

function showAnswer(box, section, { sentence, caveats, lead }) {
  const [ours, theirs = ""] = sentence.split(/(?<=; )(?=the API)/);
  box.querySelector(".sentence").replaceChildren(ours, element("span", {}, theirs));
  const items = caveats.map((text) => element("li", {}, ...linked(text, section, lead?.facts.warnings ?? {})));
  box.querySelector(".caveats").replaceChildren(...items);
}

// A line breaks between flags, and not at their hyphens.
function showCommand(parts) {
  document.querySelector(".command pre").replaceChildren(...parts.flatMap((part) => [" ", element("span", {}, part)]).slice(1));
}

// A gain in cost is a ratio of two costs, so it follows the prices too.
function showGains(trials) {
  for (const cell of all("[data-gain]")) {
    const numbers = cell.dataset.gain.split(" ").map(Number);
    const [ours, base] = numbers.map((number) => trials.find(({ facts }) => facts.number === number));
    const known = ours.usd && base.usd;
    setText(cell, known ? `${differ(ours, base) ? "" : "~"}${numberText(base.usd / ours.usd)}×` : UNKNOWN);
  }
}
