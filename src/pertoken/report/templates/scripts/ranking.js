// Ranks a section's trials under the reader's settings, as results/ranking.py does.

function ranked(section, settings) {
  const trials = section.trials.map((given) => priced(given, settings));
  markCompeting(trials);
  for (const trial of trials) {
    trial.mayWin = trial.qualifies && trial.competes;
    trial.sized = Boolean(settings.traffic && trial.mayWin && trial.copy);
    if (trial.sized) Object.assign(trial.row, fleetOf(trial.copy, settings));
  }
  trials.sort(order);
  (trials[0].sized ? markCheapestFleets : markCheapestTokens)(trials, settings);
  return trials;
}

function priced({ facts, datum }, { prices, api, slo }) {
  const bill = billOf(facts, prices);
  const row = costsOf(facts, bill, api ?? facts.api);
  for (const key of model.fleetKeys) row[key] = null;
  const check = judge(facts, slo);
  const isSlow = !facts.sustained || check.met === false;
  return {
    facts,
    datum,
    bill,
    row,
    check,
    copy: copyOf(facts, bill, row),
    usd: row[facts.costKey],
    qualifies: facts.valid && facts.sustained && facts.speed > 0 && (!hasLimits(slo) || check.met === true),
    standing: !facts.valid ? "invalid" : facts.overloaded ? "overloaded" : isSlow ? "too slow" : "",
  };
}

// A search's probe competes only below an answer that cannot win, as in results/searches.py.
function markCompeting(trials) {
  const lost = trials.filter(({ facts, qualifies }) => facts.isAnswer && !qualifies);
  for (const trial of trials) {
    const { searched, isAnswer, search, level } = trial.facts;
    const standsIn = ({ facts }) => facts.search === search && 0 < level && level < facts.level;
    trial.competes = !searched || isAnswer || lost.some(standsIn);
  }
}

function rankOf({ facts, mayWin, row, usd }) {
  const bill = row.usd_per_month;
  const fleet = bill === null ? [Infinity, row.gpus_needed || row.copies_needed || Infinity] : [rounded(bill, 6), 0];
  return [!facts.valid, !mayWin, ...fleet, usd ?? Infinity, -facts.speed, facts.readOrder];
}

function order(one, other) {
  const [ours, theirs] = [one, other].map((trial) => (trial.rank ??= rankOf(trial)));
  const place = ours.findIndex((key, i) => key !== theirs[i]);
  return place < 0 ? 0 : ours[place] - theirs[place];
}

function markCheapestTokens(trials) {
  const [first] = trials;
  for (const trial of trials.filter(({ mayWin }) => mayWin && first.usd !== null)) {
    const { speed, utilization } = trial.facts;
    const budget = first.usd * millionsPerHour(speed * utilization) - trial.bill.busy * utilization;
    trial.row.tie_usd_per_gpu_hour = gpuPriceWithin(trial.bill, budget);
    if (trial === first) trial.standing = "cheapest";
    else if (trial.usd !== null && !differ(trial, first)) trial.standing = "tie";
  }
}

// Another set-up ties if noise in the two rates could make its bill as low as the first's.
function markCheapestFleets(trials, sizing) {
  const [[first], seen] = [trials, new Set()];
  const best = first.row.usd_per_month;
  const most = billAt(first.copy, sizing, first.facts.rateMargins[0]);
  for (const trial of trials.filter(({ sized }) => sized && best !== null)) {
    const { copy, facts, row } = trial;
    const budget = (best / HOURS_PER_MONTH - busyUsdPerHour(copy, sizing)) / row.copies_needed;
    row.tie_usd_per_gpu_hour = gpuPriceWithin(trial.bill, budget);
    if (trial === first) trial.standing = "cheapest";
    else if (!seen.has(facts.name) && billAt(copy, sizing, facts.rateMargins[1]) <= most) trial.standing = "tie";
    seen.add(facts.name);
  }
}

// Of the trials that miss the SLO or lack a figure for it, the one that comes nearest.
function nearestMiss(trials) {
  const misses = trials.filter(({ check }) => check.missed || check.unknown);
  return misses.sort((one, other) => one.check.worst - other.check.worst)[0];
}
