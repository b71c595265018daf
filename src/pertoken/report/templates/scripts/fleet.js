// Sizes a fleet, as results/fleet.py does. A `sizing` has the traffic and the headroom.

const SECONDS_PER_MONTH = 3600 * HOURS_PER_MONTH;

// Floating-point error must not turn an exact multiple into one more copy.
const roundedUp = (copies) => Math.max(1, Math.ceil(rounded(copies, 9)));
const copiesFor = (copy, { traffic, headroom }, rate = traffic.peak) =>
  roundedUp((rate * (1 + headroom)) / copy.rate);
const busyUsdPerHour = (copy, { traffic }) => (copy.busy_usd_per_hour * traffic.mean) / copy.rate;

// One copy of a set-up, or null if its rate is unknown.
function copyOf({ gpus, output, hosted, tokenRates: [inputs, total, rate] }, bill, costs) {
  if (!rate) return null;
  const outputs = inputs === null || total === null ? output : total - inputs;
  return {
    rate,
    gpus,
    fixed_usd_per_hour: bill.fixed,
    busy_usd_per_hour: bill.busy,
    owned: bill.charges.some((charge) => charge.owned),
    output_tokens: outputs ? outputs / rate : null,
    total_tokens: total && total / rate,
    api_usd_per_million_total: costs.api_usd_per_million_total,
    ...(hosted && total && { usd_per_request: (costs.usd_per_million_total * total) / rate / 1e6 }),
  };
}

function usdPerMonth(copy, sizing, copies = copiesFor(copy, sizing)) {
  if ("usd_per_request" in copy) return copy.usd_per_request * sizing.traffic.mean * SECONDS_PER_MONTH;
  if (copy.fixed_usd_per_hour === null) return null;
  return HOURS_PER_MONTH * (copies * copy.fixed_usd_per_hour + busyUsdPerHour(copy, sizing));
}

function apiUsdPerRequest({ api_usd_per_million_total: usd, total_tokens: tokens }) {
  return usd === null || !tokens ? null : (usd * tokens) / 1e6;
}

// The values of the fleet's row keys.
function fleetOf(copy, sizing) {
  const { peak, mean, hourly } = sizing.traffic;
  const [copies, requests] = [copiesFor(copy, sizing), mean * SECONDS_PER_MONTH];
  const [usd, api] = [usdPerMonth(copy, sizing), apiUsdPerRequest(copy)];
  const perMillion = (tokens) => (usd !== null && tokens ? (usd * 1e6) / (requests * tokens) : null);
  const bill = {
    usd_per_month: usd,
    served_usd_per_million_output: perMillion(copy.output_tokens),
    served_usd_per_million_total: perMillion(copy.total_tokens),
  };
  // A hosted API needs no copies.
  if ("usd_per_request" in copy) return bill;
  const meanCopies = hourly.length
    ? sum(hourly.map((rate) => copiesFor(copy, sizing, rate))) / hourly.length
    : 1 + ((copies - 1) * mean) / peak;
  return {
    ...bill,
    copies_needed: copies,
    gpus_needed: copy.gpus && copies * copy.gpus,
    scaled_usd_per_month: copy.owned ? null : usdPerMonth(copy, sizing, meanCopies),
    fleet_utilization: mean / (copies * copy.rate),
    api_usd_per_month: api === null ? null : api * requests,
    break_even_peak_rate: breakEvenPeak(copy, sizing),
  };
}

function breakEvenPeak(copy, { traffic, headroom }) {
  const [rent, api] = [copy.fixed_usd_per_hour, apiUsdPerRequest(copy)];
  if (rent === null || api === null) return null;
  const peak = copy.rate / (1 + headroom);
  const saved = ((peak * traffic.mean) / traffic.peak) * (api * 3600 - copy.busy_usd_per_hour / copy.rate);
  if (rounded(saved - rent, 9) <= 0) return null;
  return (roundedUp(rent / (saved - rent)) * peak * rent) / saved;
}

// The bill if a copy's rate were this multiple of the measured one.
function billAt(copy, sizing, multiple) {
  const copies = copiesFor({ rate: copy.rate * Math.max(multiple, 0.01) }, sizing);
  return rounded(usdPerMonth(copy, sizing, copies) ?? Infinity, 6);
}
