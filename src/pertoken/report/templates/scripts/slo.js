// Judges a trial against an SLO, as results/slo.py does. Limits are in seconds, except the speed.

const SPEED_LIMIT = "tokens_per_s_per_user";
const UNSUSTAINED_RATIO = 1.1;

const rounded = (value, decimals) => Number(value.toFixed(decimals));
const hasLimits = (slo) => Object.keys(slo).length > 0;
const limitText = (name, value) =>
  name === SPEED_LIMIT ? `${Number(value.toPrecision(3))} tokens/s` : timeText(value);

function judge(facts, slo) {
  if (!facts.valid) return { met: false, worst: Infinity };
  const ratio = (name, value) => rounded(name === SPEED_LIMIT ? slo[name] / value : value / slo[name], 9);
  const known = Object.keys(slo).filter((name) => name in facts.limited);
  const unknown = Object.keys(slo).filter((name) => !known.includes(name));
  const ratios = known.map((name) => ratio(name, facts.limited[name].value));
  const missed = known
    .filter((_, index) => ratios[index] > 1)
    .map((name) => `${model.limits[name]} ${limitText(name, facts.limited[name].value)}`)
    .join(" and ");
  if (!facts.sustained) {
    const why = facts.overloaded ? "a growing backlog" : "a run that was stopped early";
    return { met: false, worst: Math.max(UNSUSTAINED_RATIO, ...ratios), missed: missed || why };
  }
  const ends = known.map((name) => facts.limited[name].ends.map((end) => ratio(name, end)));
  return {
    met: missed ? false : unknown.length || !hasLimits(slo) ? null : true,
    worst: Math.max(0, ...ratios),
    withinNoise: ends.flat().some((end) => end > 1),
    missed: missed + (missed && facts.failed ? " (failed requests count)" : ""),
    unknown: unknown.map((name) => model.limits[name]).join(" and "),
  };
}

function describe(slo) {
  const words = ([name, limit]) =>
    `${model.limits[name]} ${name === SPEED_LIMIT ? "≥" : "≤"} ${limitText(name, limit)}`;
  return Object.entries(slo).map(words).join(" and ");
}

const within = (slo) => (hasLimits(slo) ? ` within ${describe(slo)}` : "");
