// The top of the page: one run's figures, or several runs side by side.

const totalSeconds = (run) => sum(Object.values(run.timeline.seconds).map(sum));
const progress = (run) => whole(run.rounds) + (run.planned_rounds > run.rounds ? ` of ${whole(run.planned_rounds)}` : "");
const finalMetrics = (run) =>
  new Map(run.timeline.metrics.map(({ name, points }) => [name, metricFormat(name)(points.at(-1)[2])]));

function nameList(names, limit) {
  const shown = names.slice(0, limit).map((name) => shortName(name, 30)).join(", ");
  return names.length > limit ? `${shown} and ${whole(names.length - limit)} more` : shown;
}

function settingsOf(run) {
  const flatten = (table, prefix) => Object.entries(table).flatMap(([key, value]) => {
    if (value === null) return [];
    return value.constructor === Object ? flatten(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]];
  });
  return new Map(flatten(run.settings, ""));
}

function notices(run) {
  const notes = Object.entries(run.notes).sort(([, a], [, b]) => b - a).slice(0, 3);
  return [
    run.status === "running" && "The run was not over when this page was written. Reload it for later rounds.",
    run.status === "interrupted" && "The run was interrupted. The same command resumes it.",
    run.status === "failed" && `The run failed: ${run.error}`,
    !run.rounds && "No round has been committed.",
    run.warning && `Compression: ${run.warning}.`,
    ...notes.map(([note, rounds]) => `In ${counted(rounds, "round")}: ${note}`),
  ].filter(Boolean).map((text) => html("p", { class: "notice" }, text));
}

function stagedInWords({ byzantine, detection, persistently_flagged }) {
  if (!byzantine?.length || detection?.power == null) return "";
  const staged = new Set(byzantine), caught = persistently_flagged.filter((name) => staged.has(name)).length;
  const rates = `power ${detection.power.toFixed(2)}, false discoveries ${detection.fdp.toFixed(2)}`;
  return `${whole(caught)} of ${whole(staged.size)} staged attackers; ${rates}`;
}

function figures(run) {
  const figure = (label, value, ...details) =>
    html("div", { class: "figure" }, soft(label), html("strong", {}, value), details.filter(Boolean).map((detail) => soft(detail)));
  const [first, ...others] = finalMetrics(run), flagged = run.bySuspicion.filter((worker) => worker.persistent).map(({ name }) => name);
  return html("div", { class: "figures" },
    first && figure(named(first[0]), first[1], others.slice(0, 3).map(([name, value]) => `${shortened(name, 30)} ${value}`).join(", ")),
    figure("bytes against float32 FedAvg", `${saving(run.bytes.dense, moved(run.bytes))} fewer`,
      `${byteSize(moved(run.bytes))} in place of ${byteSize(run.bytes.dense)}`),
    figure("flagged persistently", `${whole(flagged.length)} of ${whole(run.workers.length)}`, nameList(flagged, 3), stagedInWords(run)),
    figure("rounds", progress(run), `in ${duration(totalSeconds(run))}`));
}

function comparisonSection(runs) {
  const metrics = runs.map(finalMetrics), names = [...new Set(metrics.flatMap((each) => [...each.keys()]))].slice(0, 4);
  const label = (run) => [swatch(run.colour), named(run.name)];
  const results = table(
    ["run", "status", "rounds", ...names.map(named), "up", "down", "fewer than FedAvg by", "flagged persistently", "time"],
    runs.map((run, index) => [
      label(run), run.status ?? "–", progress(run), ...names.map((name) => metrics[index].get(name) ?? "–"),
      byteSize(run.bytes.up), byteSize(run.bytes.down), saving(run.bytes.dense, moved(run.bytes)),
      `${whole(run.persistently_flagged.length)} of ${whole(run.workers.length)}`, duration(totalSeconds(run)),
    ]));
  const settings = runs.map(settingsOf), keys = [...new Set(settings.flatMap((each) => [...each.keys()]))];
  const rows = keys
    .map((key) => [key, ...settings.map((each) => each.get(key) ?? "–")])
    .filter(([, ...values]) => new Set(values).size > 1);
  const differences = html("details", { open: rows.length <= 8 ? "" : null },
    html("summary", {}, `${counted(rows.length, "setting")} that differ${rows.length === 1 ? "s" : ""}`),
    table(["setting", ...runs.map(label)], rows));
  return section("comparison", "Results", null, results, rows.length > 0 && differences);
}

function settingsSection(run) {
  const settings = [...settingsOf(run)].map(([key, value]) => soft(`${key} = ${value}`));
  return settings.length > 0 && html("section", { id: "settings" },
    html("details", {}, html("summary", {}, "Settings"), html("div", { class: "grid", style: "gap:2px 22px;margin-top:10px" }, settings)));
}
