// A sized fleet in sentences, as in results/fleet_text.py.

const FEWER_REPLICAS = 0.9;

function hardwareText({ facts, row }) {
  if (facts.hosted) return facts.hardware;
  if (!facts.gpuNames || !row.gpus_needed) return counted(row.copies_needed, "server");
  return counted(row.gpus_needed, `${facts.gpuNames} GPU`);
}

function trafficText(traffic) {
  const [peak, mean] = [traffic.peak, traffic.mean].map(rateText);
  const rates = `${peak} request${peak === "1" ? "" : "s"} a second`;
  return peak === mean ? `${rates} at all hours` : `${rates} at peak, and ${mean} on average`;
}

function fleetAnswer(trial) {
  const { usd_per_month: usd, api_usd_per_month: api } = trial.row;
  const bill = usd === null ? "with no price" : `${monthlyText(usd)} a month`;
  const theirs = api === null ? "" : `; the API would cost ${monthlyText(api)}`;
  return `${hardwareText(trial)}, ${bill}${marksText(trial)}${theirs}.`;
}

function* fleetCaveats(first, [tie, ...moreTies], settings) {
  const { facts, row } = first;
  const [copies, [, , rate]] = [row.copies_needed, facts.tokenRates];
  const which = copies === 1 ? `1 copy of ${facts.name}, which` : `${fixed(copies ?? 0, 0)} copies of ${facts.name}. Each`;
  const served = `${rateText(rate)} requests a second${within(settings.slo)}. The traffic is ${trafficText(settings.traffic)}`;
  yield facts.hosted
    ? `That is ${facts.name}, which is paid per token. It served ${served}.`
    : `That is ${which} serves ${served}, and the fleet has at least ${percentText(settings.headroom)} of headroom.`;
  yield* againstApi(row);
  if (tie) {
    const rest = moreTies.length ? ` and ${counted(moreTies.length, "other")}` : "";
    const fleet = `${hardwareText(tie)}, ${monthlyText(tie.row.usd_per_month)} a month`;
    yield `Within the uncertainty of the rates, it ties with ${tie.facts.name} (${fleet})${rest}.`;
  }
  const have = facts.wholeReplicas * copies;
  const needed = copiesFor({ rate: rate / facts.wholeReplicas }, settings);
  if (needed <= FEWER_REPLICAS * have) {
    yield `About ${fixed(needed, 0)} of its ${fixed(have, 0)} replicas would be enough. ` +
      "If you can rent fewer GPUs than a whole copy has, measure that set-up too.";
  }
}

function* againstApi({ usd_per_month: usd, api_usd_per_month: api, break_even_peak_rate: turn }) {
  if (usd === null || api === null) return;
  const gap = Math.abs(usd - api);
  const now = gap < 0.005 ? "Both cost the same" : `The ${api < usd ? "API" : "fleet"} saves ${monthlyText(gap)} a month`;
  yield turn === null
    ? `${now}. This fleet does not beat the API at any traffic of this shape.`
    : `${now}. The fleet is cheaper at every peak above ${rateText(turn)} requests a second, if the traffic keeps its shape.`;
}
