// Draws each chart as it comes into view. An edit only hands new data to the charts that are near.

// A chart waits until typing has paused for this many milliseconds.
const PAUSE = 80;
const figures = all("figure[data-chart]");
// For each section, the data of its charts by the name of their source.
const chartData = [];
const views = new Map();
const near = new Set();

function dataOf(figure) {
  const { data, section, source } = model.charts[figure.dataset.chart];
  return data ?? chartData[section][source];
}

function specOf(figure, width) {
  const font = getComputedStyle(document.body).fontFamily;
  return {
    ...model.charts[figure.dataset.chart].spec,
    data: { name: "rows", values: structuredClone(dataOf(figure)) },
    width,
    padding: 0,
    background: "transparent",
    autosize: { type: "fit-x", contains: "padding", resize: true },
    config: { ...model.config, font, legend: { disable: true } },
  };
}

// One drawing of a figure follows another, so that the last edit is the one that shows.
const draw = (figure) => (figure.drawing = Promise.resolve(figure.drawing).then(() => drawNow(figure)));

async function drawNow(figure) {
  const plot = figure.querySelector(".plot");
  const [width, data, before] = [plot.clientWidth, dataOf(figure), views.get(figure)];
  if (!width || (before?.width === width && before.data === data)) return;
  if (before?.width === width) {
    before.data = data;
    return before.view.data("rows", structuredClone(data)).runAsync();
  }
  const holder = element("div");
  const { view } = await vegaEmbed(holder, specOf(figure, width), { renderer: "svg", actions: false, logLevel: 1 });
  before?.view.finalize();
  views.set(figure, { view, width, data });
  plot.replaceChildren(holder);
}

// This draws one chart at a time, so that a keystroke never waits for more than one.
let drawTimer;
function drawSoon(waiting = [...near], delay = PAUSE) {
  clearTimeout(drawTimer);
  document.body.classList.toggle("drawing", waiting.length > 0);
  if (!waiting.length) return;
  const timer = (drawTimer = setTimeout(async () => {
    await draw(waiting[0]);
    if (timer === drawTimer) drawSoon(waiting.slice(1), 0);
  }, delay));
}

// A report may have hundreds of timelines, so only those of the runs that are open are drawn.
const drawAll = () => Promise.all(figures.filter((figure) => !figure.closest(".run:not([open])")).map(draw));

function showCharts(index, trials, settings) {
  const data = (chartData[index] = { ranking: rankingData(trials, settings), traffic: trafficData(trials, settings) });
  for (const figure of all(`[data-section="${index}"] figure`)) {
    const { needs } = figure.dataset;
    if (needs) figure.hidden = data.ranking.every((datum) => datum[needs] === null);
    if (!figure.matches(".traffic")) continue;
    figure.hidden = !data.traffic.length;
    const item = ([name, colour]) => {
      const dot = element("i");
      dot.style.background = colour;
      return element("li", {}, dot, name);
    };
    const legend = new Map(data.traffic.map(({ series, colour }) => [series, colour]));
    figure.querySelector(".legend").replaceChildren(...[...legend].map(item));
  }
}

function watchCharts() {
  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { isIntersecting, target } of entries) near[isIntersecting ? "add" : "delete"](target);
      drawSoon([...near], 0);
    },
    { rootMargin: "400px" },
  );
  figures.forEach((figure) => watcher.observe(figure));
  addEventListener("resize", () => drawSoon());
}
