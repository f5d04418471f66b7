// Who was flagged and when, and one round's scores against its threshold.

function describeVerdict(exact, row) {
  const index = exact.rows.indexOf(row);
  const refusals = exact.refused.filter(([refused]) => refused === row).map(([, reason]) => `refused as ${reason}`);
  if (index < 0) return exact.missing.includes(row) ? ["missing: asked, but silent when the round closed", ...refusals]
    : refusals.length ? refusals : ["not asked"];
  const [score, deviation, reason] = [exact.score[index], exact.deviation[index], exact.reason[index]];
  return [
    OUTCOMES[exact.outcome[index]].label + (reason && `: ${reason}`),
    score !== null && `score ${number(score)}${exact.threshold === null ? "" : `, threshold ${number(exact.threshold)}`}`,
    deviation !== null && `${number(deviation, 3)}× the noise from the centre`,
    ...refusals,
  ];
}

function roundInWords(exact) {
  const parts = [
    ...OUTCOMES.map(({ label }, code) => [exact.outcome.filter((outcome) => outcome === code).length, label]),
    [new Set(exact.refused.map(([row]) => row)).size, "refused"],
    [exact.missing.length, "missing"],
  ];
  const counts = parts.filter(([count]) => count).map(([count, label]) => `${whole(count)} ${label}`).join(", ");
  const threshold = exact.threshold === null ? "No threshold in this round" : `Threshold ${number(exact.threshold)}`;
  return `${counts}. ${threshold}. ${exact.note}`;
}

function drawScores(run, exact, width) {
  const points = exact.rows
    .map((row, index) => ({ row, score: exact.score[index], ...OUTCOMES[exact.outcome[index]] }))
    .filter(({ score }) => score !== null)
    .sort((a, b) => b.score - a.score);
  if (!points.length) return soft("Nobody was scored in this round.");
  const scores = points.map(({ score }) => score), { threshold } = exact;
  const sizes = scores.map(Math.abs).filter(Boolean), unit = Math.max(quantile(sizes, 0.5) || 1, most(sizes) / 1e100);
  const range = [...scores, 0, threshold ?? 0], step = (width - 68) / points.length, hasNames = step >= 48;
  const nameAt = (rank) => run.workers[points[rank - 1].row].name;
  const chart = frame(width, 190, `Scores in round ${exact.round}`,
    { low: 0.5, high: points.length + 0.5, integers: true, format: (rank) => (hasNames ? "" : `#${whole(rank)}`) },
    { low: least(range), high: most(range), warp: signedLog(10 ** Math.round(Math.log10(unit))), pad: 0.07 });
  const { root, x, y } = chart;
  fill(root, {}, [
    points.map(({ score, colour }, index) => [
      step >= 6 && svg("line", { x1: x.at(index + 1), x2: x.at(index + 1), y1: y.at(0), y2: y.at(score), stroke: colour, opacity: 0.4 }),
      svg("circle", { cx: x.at(index + 1), cy: y.at(score), r: clamp(step / 3, 2, 5), fill: colour }),
      hasNames && svg("text", { x: x.at(index + 1), y: y.from + 16, "text-anchor": "middle" }, shortName(nameAt(index + 1), Math.floor(step / 6.5))),
    ]),
    threshold !== null && [
      svg("line", { class: "threshold", x1: x.from, x2: x.to, y1: y.at(threshold), y2: y.at(threshold), stroke: "#1c2430", "stroke-dasharray": "6 4" }),
      svg("text", { x: x.to, y: Math.max(10, y.at(threshold) - 5), "text-anchor": "end" }, `threshold ${number(threshold)}`),
    ],
  ]);
  return withCursor(chart, (value) => {
    const rank = clamp(Math.round(value), 1, points.length);
    return [rank, [nameAt(rank), ...describeVerdict(exact, points[rank - 1].row)]];
  });
}

function screeningSection(run) {
  const { map } = run;
  if (!map.ends.length) return section("screening", "Screening", null, soft("This run has none of the rounds that were asked for."));
  let column = map.ends.length - 1, workers = run.bySuspicion;
  const picture = fitted((width) => {
    if (!workers.length) return soft("No worker has that name.");
    const drawn = drawMap(run, workers, width, choose);
    drawn.mark(column);
    return drawn;
  });
  const scores = fitted((width) => drawScores(run, map.exact[column], width));
  const heading = html("h3"), words = soft();
  const slider = html("input", { type: "range", min: 0, max: column, "aria-label": "Round", oninput: () => choose(+slider.value) });
  function choose(chosen) {
    slider.value = column = chosen;
    heading.textContent = `Scores in round ${whole(map.exact[column].round)}, highest first`;
    words.textContent = roundInWords(map.exact[column]);
    picture.firstChild?.mark?.(column);
    scores.redraw();
  }
  choose(column);
  const finder = workerFinder(run, (found) => {
    workers = found;
    picture.redraw();
  });
  const merged = map.ends[0] > 1 &&
    soft(`A column is ${counted(map.ends[0], "round")} and opens the last of them. To see each one: fedsieve report DIR --rounds FIRST-LAST`);
  return section("screening", "Screening", html("div", { class: "bar" }, mapLegend(), finder),
    picture,
    soft(`Darker is a higher score, up to ${map.hottestRatio}× the round's median. Flagged updates are dropped; one that differs is kept. Click for a round's scores.`),
    merged,
    html("div", { id: "round" }, html("div", { class: "bar spread" }, html("div", {}, heading, words), slider), scores));
}
