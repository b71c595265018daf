// Prices a trial, as results/cost.py does.

const HOURS_PER_MONTH = 730;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const millionsPerHour = (tokensPerSecond) => (tokensPerSecond * 3600) / 1e6;

// A typed price is a rent, so it replaces an owned GPU's electricity too.
function billOf(facts, prices) {
  if (facts.hosted) {
    const { origin, date } = facts.hosted;
    return { charges: [], fixed: null, idle: 0, busy: 0, origin, date, isExample: false };
  }
  const charges = facts.charges.map((charge) => {
    const usd = prices[charge.box];
    if (usd === undefined) return charge;
    const rent = charge.quantity ? usd * charge.quantity : null;
    return { ...charge, rent, idle: 0, busy: 0, owned: false, origin: "", date: "" };
  });
  const total = (part) => sum(charges.map((charge) => charge[part] ?? 0));
  const known = charges.every(({ store, rent, busy }) => store || (rent !== null && busy !== null));
  const origin = distinct(charges.map((charge) => charge.origin)).join("; ");
  return {
    charges,
    // The rent and idle electricity are paid whether it serves or not.
    fixed: known ? total("rent") + total("idle") : null,
    idle: total("idle"),
    busy: total("busy"),
    origin,
    date: distinct(charges.map((charge) => charge.date)).join("; "),
    isExample: origin.toLowerCase().includes("example price"),
  };
}

// The values of the row keys that follow from the bill and the API's price.
function costsOf(facts, bill, api) {
  const { output, total, inputs, ratio, utilization } = facts;
  const hourly = bill.fixed === null ? null : bill.fixed + bill.busy * utilization;
  const perMillion = (speed) =>
    hourly === null || !speed ? null : hourly / millionsPerHour(speed * utilization);
  const usd = perMillion(output);
  const split = usd === null || inputs === null ? null : usd / (1 + (ratio * inputs) / output);
  const theirs = api && !facts.hosted ? apiUsdPerMillion(facts.tokenRates, api) : null;
  return {
    usd_per_hour: hourly,
    usd_per_million_output: usd,
    usd_per_million_total: perMillion(total),
    split_usd_per_million_input: facts.tokens === "input" ? perMillion(total) : split && split * ratio,
    split_usd_per_million_output: split,
    split_method: split === null ? null : facts.splitMethod,
    api_usd_per_million_total: theirs,
    break_even_million_tokens_per_month: breakEvenVolume(facts, bill, theirs),
    tie_usd_per_gpu_hour: null,
    ...facts.hosted.costs,
  };
}

function apiUsdPerMillion([inputs, total], api) {
  return inputs === null || !total ? null : (api.input * inputs + api.output * (total - inputs)) / total;
}

function breakEvenVolume({ tokenRates: [, total], utilization }, bill, api) {
  if (bill.fixed === null || api === null) return null;
  const saved = api - bill.busy / millionsPerHour(total);
  if (saved <= 0 || bill.fixed / saved > millionsPerHour(total) * utilization) return null;
  return (bill.fixed * HOURS_PER_MONTH) / saved;
}

// The price per GPU-hour that gives this fixed cost. Electricity and a store keep theirs.
function gpuPriceWithin({ charges, idle }, fixedUsdPerHour) {
  const cards = charges.filter((charge) => !charge.store);
  if (cards.length !== 1 || !cards[0].gpus || cards[0].busy === null) return null;
  const stores = sum(charges.map(({ store, rent }) => (store && rent) || 0));
  const left = fixedUsdPerHour - stores - idle;
  return left >= 0 ? left / cards[0].gpus : null;
}
