// The data of the charts that follow the reader's settings. Their specifications are in charts.py.

const MOST_CURVES = 4;
const MOST_STEPS = 80;
// A rival that costs more than this many times the winner and the API would flatten their curves.
const MOST_RIVAL_RATIO = 3;
// Without stated traffic, the chart runs up to this many copies of the winner.
const DEFAULT_COPIES = 10;

function rankingData(trials, { slo }) {
  const [groups, frontier] = [new Set(), frontierOf(trials)];
  // A speed per user is a limit on the median TPOT.
  const limits = { ...slo, median_tpot: Math.min(slo.median_tpot ?? Infinity, 1 / (slo[SPEED_LIMIT] ?? 0)) };
  const lines = Object.entries(limits).filter(([, limit]) => limit < Infinity);
  return trials.map((trial, rank) => {
    const { datum, row, usd, standing, competes } = trial;
    return {
      ...datum,
      ...(rank ? {} : Object.fromEntries(lines.map(([name, limit]) => [`${name}_limit`, limit * 1000]))),
      rank,
      standing,
      competes,
      usd,
      usd_text: figureText("usd_per_million_total", usd),
      monthly: row.usd_per_month,
      monthly_text: figureText("usd_per_month", row.usd_per_month),
      bar: !groups.has(datum.group) && groups.add(datum.group).size <= model.mostBars,
      frontier: frontier.has(trial),
    };
  });
}

function frontierOf(trials) {
  const usable = trials.filter(({ facts, competes }) => competes && facts.valid && facts.sustained);
  const placed = usable.filter(({ datum, usd }) => datum.speed && usd !== null);
  let cheapest = Infinity;
  placed.sort((a, b) => b.datum.speed - a.datum.speed || a.usd - b.usd);
  return new Set(placed.filter(({ usd }) => usd < cheapest && (cheapest = usd) >= 0));
}

// The monthly bill of the best set-ups and of the API, as the traffic grows and keeps its shape.
function trafficData(trials, { traffic, headroom }) {
  const priced = trials.filter(({ mayWin, copy, usd }) => mayWin && copy && usd !== null);
  const names = distinct(priced.map(({ facts }) => facts.name)).slice(0, MOST_CURVES);
  const best = names.map((name) => priced.find(({ facts }) => facts.name === name));
  const [first] = best;
  if (!first) return [];
  // A set-up keeps the colour that it has in the other charts, if each of these has one.
  const colours = best.every(({ datum }) => datum.colour) ? best.map(({ datum }) => datum.colour) : model.palette;
  const share = traffic ? traffic.mean / traffic.peak : 1;
  const sizingAt = (peak) => ({ traffic: { peak, mean: peak * share }, headroom });
  const stepOf = (copy) => copy.rate / (1 + headroom);
  // The hardware sets the scale, even where a hosted API wins.
  const lead = best.find(({ facts }) => !facts.hosted) ?? first;
  const turn = lead.row.break_even_peak_rate ?? 0;
  const end = traffic
    ? Math.max(2 * traffic.peak, turn < 8 * traffic.peak ? 1.25 * turn : 0)
    : DEFAULT_COPIES * stepOf(lead.copy);

  const api = apiUsdPerRequest(lead.copy);
  const apiUsd = (peak) => api * peak * share * SECONDS_PER_MONTH;
  const most = MOST_RIVAL_RATIO * Math.max(usdPerMonth(lead.copy, sizingAt(end)), apiUsd(end));
  const curves = best.flatMap(({ copy, facts }, index) => {
    if (!facts.hosted && usdPerMonth(copy, sizingAt(end)) > most) return [];
    const line = { series: facts.name, colour: colours[index], kind: index ? "rival" : "best" };
    const point = (peak, copies) => ({ ...line, peak, usd: usdPerMonth(copy, sizingAt(peak), copies) });
    const steps = copiesFor(copy, sizingAt(end));
    const corners = (_, n) => [n, n + 1].map((k) => point(Math.min(k * stepOf(copy), end), n + 1));
    const points = facts.hosted || steps > MOST_STEPS ? [point(0), point(end)] : Array.from({ length: steps }, corners).flat();
    return traffic ? [...points, { ...point(traffic.peak), isYours: true }] : points;
  });
  if (api !== null) {
    const line = { series: "The API", colour: model.apiColour, kind: "api" };
    const point = (peak) => ({ ...line, peak, usd: apiUsd(peak) });
    curves.push(point(0), point(end), ...(traffic ? [{ ...point(traffic.peak), isYours: true }] : []));
  }
  return curves.map((point, order) => ({ ...point, order, usd_text: monthlyText(point.usd) }));
}
