// Writes numbers as units.py and report/text.py do.

const UNKNOWN = "–";

// Like Python, this rounds an exact half to the even digit.
function fixed(value, decimals) {
  const scale = 10 ** decimals;
  const below = Math.floor(value * scale);
  const roundsDown = (value * 2 ** (decimals + 1)) % 2 === 1 && below % 2 === 0;
  const text = (roundsDown ? below / scale : value).toFixed(Math.min(decimals, 100));
  return text.replace(/^\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
}

const decimalsOf = (value) => Math.max(2 - Math.floor(Math.log10(value) + 1e-12), 0);
const trimmed = (text) => (text.includes(".") ? text.replace(/\.?0+$/, "") : text);
const sixDigits = (value) => Number(value.toPrecision(6));
// As a box or a flag takes it: without an exponent or a thousands separator.
const plain = (value) => trimmed(value.toFixed(12 - Math.max(Math.floor(Math.log10(value)), 0)));

const numberText = (value) => fixed(value, value ? decimalsOf(Number(value.toPrecision(3))) : 0);
const rateText = (rate) => trimmed(numberText(rate));
const threeDigits = (value) => trimmed(fixed(value, value ? decimalsOf(value) : 0));
const usdText = (usd) => `$${fixed(usd, usd > 0 ? Math.max(2, decimalsOf(usd)) : 0)}`;
const monthlyText = (usd) => `$${fixed(usd, usd >= 99.995 ? 0 : 2)}`;
const percentText = (share) => `${sixDigits(share * 100)}%`;
const counted = (count, noun) => `${fixed(count, 0)} ${noun}${count === 1 ? "" : "s"}`;
const distinct = (items) => [...new Set(items)].filter(Boolean);

function timeText(seconds) {
  if (seconds >= 100) return `${fixed(seconds, 0)} s`;
  return seconds >= 0.9995 ? `${threeDigits(seconds)} s` : `${threeDigits(seconds * 1000)} ms`;
}

// The value of a row key, in the unit of its column.
function figureText(key, value) {
  if (value === null) return UNKNOWN;
  const unit = model.units[key];
  if (unit === "USD") return key.endsWith("_per_month") ? monthlyText(value) : usdText(value);
  if (unit === "share") return `${fixed(value * 100, 0)}%`;
  if (unit === "count") return fixed(value, 0);
  return unit === "text" ? value : numberText(value);
}
