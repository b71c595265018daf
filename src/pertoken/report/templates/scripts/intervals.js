// Whether the costs of two trials can be told apart, as in results/intervals.py.

// The table holds Student's t at even steps of 1 / freedom, from 0 to 1.
function studentT(freedom) {
  const table = model.studentT;
  const place = (table.length - 1) / freedom;
  const below = Math.min(Math.floor(place), table.length - 2);
  return table[below] * (table[below + 1] / table[below]) ** (place - below);
}

function differ(one, other) {
  const gap = Math.abs(one.usd - other.usd);
  const floors = [one, other].map(({ usd, facts }) => usd * facts.floor);
  if (gap <= Math.max(1e-9 * Math.max(one.usd, other.usd), Math.hypot(...floors))) return false;
  const sides = [one, other].map(({ usd, facts }) => [usd * facts.margin, facts.repeats - 1]);
  if (sides.some(([, freedom]) => !freedom)) {
    return gap > Math.hypot(...sides.map(([margin], i) => Math.max(margin, floors[i])));
  }
  const parts = sides.map(([margin, freedom]) => (margin / studentT(freedom)) ** 2);
  const variance = parts[0] + parts[1];
  if (!variance) return true;
  const inverse = sum(parts.map((part, i) => (part / variance) ** 2 / sides[i][1]));
  return gap > studentT(1 / inverse) * Math.sqrt(variance);
}
