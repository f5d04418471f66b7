// Unpacks the data and lays out the page.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const details = (run) =>
  [run.rounds > 0 && [screeningSection(run), bytesSection(run), compressionSection(run), workersSection(run), timeSection(run)], settingsSection(run)];

function oneRun(run) {
  return [notices(run), run.rounds > 0 && [figures(run), learningSection([run])], details(run)];
}

function severalRuns(runs) {
  const chosen = html("div");
  const buttons = runs.map((run, index) => html("button", { onclick: () => choose(index) }, swatch(run.colour), named(run.name)));
  function choose(index) {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    chosen.replaceChildren(html("div", {}, notices(runs[index]), runs[index].rounds > 0 && figures(runs[index]), details(runs[index])));
  }
  choose(0);
  return [comparisonSection(runs), learningSection(runs), html("nav", { class: "bar" }, html("h2", {}, "One run in detail"), buttons), chosen];
}

const { runs, written } = await unpack(document.getElementById("data").textContent);
runs.forEach((run, index) => {
  run.colour = RUN_COLOURS[index % RUN_COLOURS.length];
  rankWorkers(run);
});
const { task, compression, detection } = runs[0].settings, alone = runs.length === 1;
const setup = alone && task ? [task, `compression: ${compression.scheme}`, `detection: ${detection.method}`] : [];
fill(document.querySelector("main"), {}, [
  html("header", { class: "bar spread" },
    html("h1", {}, alone ? runs[0].name : `${runs.length} runs compared`),
    soft([...setup, `written by fedsieve ${written}`].join(" · "))),
  alone ? oneRun(runs[0]) : severalRuns(runs),
]);
