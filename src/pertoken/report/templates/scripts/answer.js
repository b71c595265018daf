// Says who won and what to bear in mind, in the words of results/ranking.py and fleet_text.py.

// `lead` is the trial that the sentence names, if it names one.
function answerOf(trials, settings) {
  const [first] = trials;
  if (!first.mayWin) return { caveats: [], ...whyNoWinner(trials, settings.slo) };
  const ties = trials.filter((trial) => trial.standing === "tie");
  if (first.sized) {
    const caveats = [...fleetCaveats(first, ties, settings), ...caveatsOf(trials, settings)];
    return { lead: first, sentence: fleetAnswer(first), caveats };
  }
  const caveats = first.usd === null ? [] : [...caveatsOf(trials, settings)];
  if (settings.traffic) caveats.push("Its requests a second are unknown, so it sizes no fleet.");
  return { lead: first, sentence: tokenAnswer(trials, ties, within(settings.slo)), caveats };
}

function marksText({ facts, bill }) {
  const failed = facts.failed && `${fixed(facts.failed, 0)} failed`;
  const marks = distinct([facts.source !== "measured" && facts.source, bill.isExample && "example price", failed]);
  return marks.length ? ` (${marks.join(", ")})` : "";
}

function tokenAnswer(trials, ties, within) {
  const [first] = trials;
  const { label, tokens, speed } = first.facts;
  if (first.usd === null) {
    const rate = `${fixed(speed, 0)} ${tokens} tokens a second${marksText(first)}`;
    const claim = trials.length === 1 ? `gives ${rate}${within}` : `is fastest${within}, with ${rate}`;
    return `${label} ${claim}. It has no price.`;
  }
  const usd = `${usdText(first.usd)} per million ${tokens} tokens${marksText(first)}`;
  if (trials.length === 1) return `${label} costs ${usd}${within}.`;
  if (!ties.length) return `${label} is cheapest${within}: ${usd}.`;
  const others = ties.length === 1 ? ties[0].facts.label : `${ties.length} others`;
  return `${label} ties with ${others} as cheapest${within}: ${usd}.`;
}

function whyNoWinner(trials, slo) {
  const { valid, sustained, speed, source } = trials[0].facts;
  if (!valid) return { sentence: "No run is valid, so there is no answer." };
  if (sustained && !speed) return { sentence: "No valid run counted any output tokens, so there is no answer." };
  const probeQualifies = trials.some((trial) => trial.qualifies);
  if (probeQualifies && !trials.some(({ facts }) => facts.isAnswer)) {
    return { sentence: "The search has no answer, and its probes alone name no winner." };
  }
  if (!hasLimits(slo)) return { sentence: "The server sustained none of these loads, so there is no answer." };
  const kind = ["measured", "imported"].includes(source) ? "" : ` ${source}`;
  const sentence = probeQualifies
    ? `Only${kind} probes meet ${describe(slo)}, and they show no load that holds. Put this SLO in the study, and run it again.`
    : `No valid${kind} run meets ${describe(slo)}.`;
  const lead = nearestMiss(trials.filter((trial) => trial.competes || !probeQualifies));
  if (!lead) return { sentence };
  const missed = lead.check.missed ? `, with ${lead.check.missed}` : "";
  const lacking = lead.check.unknown;
  const why = lead.facts.tokens === "input"
    ? ` Its requests generate no tokens, so they have no ${lacking}; limit E2EL.`
    : ` Its ${lacking} is unknown.`;
  const unknown = lacking ? why : "";
  return { lead, sentence: `${sentence} The nearest is ${lead.facts.label}${missed}.${unknown}` };
}

function* caveatsOf(trials, { slo }) {
  const [first] = trials;
  const { facts, bill, sized } = first;
  if (bill.origin === "example price") {
    yield "The price is only an example. Set your own with --price, or in the study.";
  } else if (bill.origin || bill.date) yield `Price: ${distinct([bill.origin, bill.date]).join(", ")}.`;
  if (!sized && distinct(trials.map(({ facts }) => !facts.hosted && facts.utilization)).length > 1) {
    yield "Its rivals are priced at other utilizations; set one for all with --utilization.";
  }
  yield* facts.caveats[Number(sized)][Number(hasLimits(slo))].map((index) => model.caveats[index]);
  if (first.check.withinNoise) yield "It meets the SLO only within noise; more requests would settle that.";
  if (facts.countAssumed) yield "One GPU was assumed behind each URL. If the server uses more, the cost is too low.";
  const cheaper = trials.filter(({ usd }) => usd !== null && usd < (first.usd ?? Infinity));
  const shows = ({ facts, usd }) => `${facts.label} shows ${usdText(usd)}`;
  const invalid = cheaper.find(({ facts, usd }) => !facts.valid && usd);
  if (invalid) yield `${shows(invalid)}, but is invalid (${invalid.facts.firstFinding}).`;
  const overloaded = cheaper.find(({ facts }) => facts.valid && facts.overloaded && !facts.searched);
  if (overloaded) yield `${shows(overloaded)}, but was overloaded.`;
  const unpriced = distinct(trials.map(({ mayWin, usd, facts }) => mayWin && usd === null && facts.hardware));
  if (unpriced.length && first.usd !== null) {
    yield `This hardware has no price, and was left out: ${unpriced.join(", ")}.`;
  }
}
