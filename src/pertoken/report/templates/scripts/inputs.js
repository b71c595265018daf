// Reads the reader's boxes into settings. An empty or bad box keeps the report's own value.

const all = (selector, inside = document) => [...inside.querySelectorAll(selector)];
const boxes = new Map(all("form input").map((input) => [input.name, input]));
const SECONDS = { s: 1, ms: 0.001 };

// The text of each box that differs from its default.
function typedTexts() {
  const typed = [...boxes.values()].filter(({ value, dataset }) => value.trim() && value !== dataset.default);
  return Object.fromEntries(typed.map(({ name, value }) => [name, value]));
}

// A comma may be the decimal mark, so "1,910" is ambiguous. A time may name its own unit.
function parsed(text, unit) {
  const [, digits, own] = text.trim().toLowerCase().match(/^\$?\s*(\d{1,9}(?:[.,]\d{0,9})?|[.,]\d{1,9})\s*(\D*)$/) ?? [];
  if (!digits || /^[1-9]\d*,\d{3}$/.test(digits)) return NaN;
  const number = Number(digits.replace(",", "."));
  if (unit in SECONDS) return Number((number * SECONDS[own || unit]).toPrecision(12));
  return own && own !== unit ? NaN : number;
}

function readSettings() {
  const [edits, faults] = [{}, {}];
  const refuse = (name, reason) => {
    faults[name] = reason;
    delete edits[name];
  };
  for (const [name, text] of Object.entries(typedTexts())) {
    const { unit, least, most } = model.boxes[name];
    edits[name] = parsed(text, unit);
    if (Number.isNaN(edits[name])) refuse(name, "Write a number, like 1500 or 1.5");
    else if (edits[name] < least) refuse(name, `Write at least ${plain(least / (SECONDS[unit] ?? 1))}`);
    else if (most && edits[name] > most) refuse(name, `Write at most ${plain(most)}`);
  }
  const slo = { ...model.slo };
  for (const name in model.limits) if (name in edits) slo[name] = edits[name];
  const headroom = "headroom" in edits ? edits.headroom / 100 : model.headroom;
  const [traffic, api] = [trafficOf(edits, refuse), apiOf(edits, refuse)];
  showFaults(edits, faults);
  return { edits, slo, headroom, traffic, api, prices: pricesOf(edits) };
}

// A key like h100 also prices its editions, unless a flag can hold their own price.
const pricesOf = (edits) =>
  model.prices.map(({ name, usd, coveredBy }) => {
    const wider = usd === null ? coveredBy.map((box) => model.prices[box].name) : [];
    return edits[[name, ...wider].find((each) => each in edits)];
  });

// A new peak keeps the traffic's shape, unless the mean is typed too.
function trafficOf(edits, refuse) {
  const given = model.traffic;
  const peak = edits.peak ?? given?.peak;
  const scaled = (rate) => ("peak" in edits ? sixDigits((rate * peak) / (given?.peak ?? peak)) : rate);
  const mean = peak && Math.min(Math.max(scaled(given?.mean ?? peak), model.boxes.mean.least), peak);
  setDefault(boxes.get("mean"), mean ? plain(sixDigits(mean)) : "");
  if ("mean" in edits && !(edits.mean <= peak)) refuse("mean", peak ? "This is above the peak" : "Give the peak too");
  if ("mean" in edits) return { peak, mean: edits.mean, hourly: [] };
  if (!("peak" in edits)) return given;
  const hourly = (given?.hourly ?? []).map((rate) => Math.min(scaled(rate), peak));
  return { peak, mean: hourly.length ? exactSum(hourly) / hourly.length : mean, hourly };
}

// Like math.fsum, this carries the rounding errors along, since one can decide how a figure rounds.
function exactSum(numbers) {
  let [total, error] = [0, 0];
  for (const number of numbers) {
    const [larger, smaller] = total >= number ? [total, number] : [number, total];
    total += number;
    error += larger - total + smaller;
  }
  return total + error;
}

function apiOf(edits, refuse) {
  const typed = ["api_input", "api_output"].filter((name) => name in edits);
  const api = { input: edits.api_input ?? model.api?.input, output: edits.api_output ?? model.api?.output };
  if (!Object.values(api).includes(undefined)) return typed.length ? api : null;
  typed.forEach((name) => refuse(name, "Give both API prices"));
  return null;
}

function setDefault(input, text) {
  if (input.value === input.dataset.default && input !== document.activeElement) input.value = text;
  input.dataset.default = text;
  input.placeholder = text || "none";
}

function showFaults(edits, faults) {
  for (const [name, input] of boxes) {
    const label = input.closest("label");
    input.setAttribute("aria-invalid", name in faults);
    label.classList.toggle("edited", name in edits);
    setText(label.querySelector(".bad"), name in faults ? `${faults[name]}. It is not used.` : "");
  }
}

// Each box gets its text from `texts`, or else its default.
function fill(texts) {
  for (const [name, input] of boxes) input.value = texts[name] ?? input.dataset.default;
}
