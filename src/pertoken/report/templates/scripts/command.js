// Writes the command that gives the page's figures: the report's own flags, with the edits over them.

function commandOf({ edits, slo, traffic, api }) {
  const flags = { ...model.command.flags };
  const priceFlag = ({ key, per }, usd) => `--price ${key}=${plain(usd)}${per}`;
  for (const box of model.prices) if (box.name in edits) flags[box.name] = priceFlag(box, edits[box.name]);
  for (const box of model.prices) {
    const isCovered = box.coveredBy.some((wider) => model.prices[wider].name in flags);
    if (isCovered && box.usd !== null) flags[box.name] ??= priceFlag(box, box.usd);
  }
  for (const name of Object.keys(slo).filter((name) => name in edits)) {
    flags[name] = `--slo ${name}=${plain(slo[name])}${name === SPEED_LIMIT ? "" : "s"}`;
  }
  if (traffic !== model.traffic) {
    const { peak, mean, hourly } = traffic;
    const shape = hourly.length ? `hourly=${hourly.map(plain)}` : `mean=${plain(mean)}`;
    flags.traffic = `--traffic peak=${plain(peak)},${shape}`;
  }
  if ("headroom" in edits) flags.headroom = `--headroom ${plain(edits.headroom)}%`;
  if (api) flags.api = `--api-price ${plain(api.input)}/${plain(api.output)}`;
  return [model.command.start, ...Object.values(flags), "-o report.html"];
}
