// States the question that the page answers, for a reader who does not know what P99 TTFT means.

const SHARES = { mean: "on average, replies", median: "half of all replies" };
const PROMISES = {
  ttft: (time) => `begin within ${time}`,
  tpot: (time) => `take at most ${time} per token`,
  e2el: (time) => `finish within ${time}`,
};

function promiseText([name, limit]) {
  if (name === SPEED_LIMIT) return `half of all replies arrive at ${rateText(limit)} tokens a second or more`;
  const [statistic, latency] = name.split(/_(.+)/);
  if (!(latency in PROMISES)) return describe({ [name]: limit });
  return `${SHARES[statistic] ?? `${statistic.slice(1)}% of replies`} ${PROMISES[latency](timeText(limit))}`;
}

function questionOf({ traffic, slo }) {
  const promises = Object.entries(slo).map(promiseText).join(", and ");
  return [
    traffic ? `To serve ${trafficText(traffic)}.` : "Type your traffic below to get a monthly bill.",
    promises ? `The target: ${promises}.` : "No speed target is set.",
  ].join(" ");
}
