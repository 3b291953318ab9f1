// Draws the report's charts from the JSON in #runs.
"use strict";

const FEW_DOTS = { size: 5, opacity: 0.5 };
const MANY_DOTS = { size: 3.5, opacity: 0.28 };

const runs = JSON.parse(document.getElementById("runs").textContent);
const isSingleRun = runs.length === 1;
const theme = getComputedStyle(document.documentElement);
const getColour = (name) => theme.getPropertyValue(`--${name}`).trim();
const getRunColour = (index) => getColour(`run-${index % 6}`);
const getHoldoutColour = (index) => getRunColour(isSingleRun ? 1 : index);

// Plotly reads a subset of HTML in every label, links included.
const escapeHtml = (value) => value.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const formatLabel = (run, label) => (isSingleRun ? label : `${escapeHtml(run.name)}: ${label}`);
const formatNumber = (value) => String(Number(value.toPrecision(6)));
const formatRatio = (ratio) => (ratio < 0.995 ? `${(1 / ratio).toFixed(2)}x slower` : `${ratio.toFixed(2)}x faster`);
const formatScore = (run, score) => (run.is_speedup ? formatRatio(score) : formatNumber(score));
// A geometric mean has `low` and `high`, because its interval is not symmetric.
const getBound = (score, side) => (side && (side < 0 ? score.low : score.high)) || score.mean + side * (score.margin ?? 0);
function formatInterval(score) {
  if (!("low" in score)) return formatNumber(score.mean) + (score.margin === null ? "" : ` ± ${score.margin.toPrecision(2)}`);
  const bounds = score.mean < 1 ? [1 / score.high, 1 / score.low] : [score.low, score.high];
  return formatRatio(score.mean) + (score.low === null ? "" : ` (95%: ${bounds.map((bound) => bound.toFixed(2)).join(" to ")})`);
}
const hasOnlySpeedups = runs.every((run) => run.is_speedup);
const scoreTicks = hasOnlySpeedups ? { ticksuffix: "x" } : {};
const buildAxis = (title, overrides) => ({
  title: { text: title, standoff: 8 }, gridcolor: getColour("rule"), zeroline: false, automargin: true, ...overrides,
});
// On a short axis, Plotly would put ticks at fractional counts.
const buildCountAxis = (title, maxCount) => buildAxis(title, maxCount < 12 ? { dtick: 1 } : {});
const getMaximum = (value) => Math.max(...runs.map(value));
const buildCandidateAxis = () => buildCountAxis("candidates", getMaximum((run) => run.cost.candidates));

const pendingDraws = [];

function addChart(section, caption, traces, layout, wide) {
  const figure = document.createElement("figure");
  const plot = document.createElement("div");
  figure.className = wide ? "wide" : "";
  figure.append(Object.assign(document.createElement("figcaption"), { textContent: caption }), plot);
  document.querySelector(`#${section} .charts`).append(figure);
  const common = {
    height: 320, margin: { l: 56, r: 12, t: 8, b: 44 }, hovermode: "closest", showlegend: true,
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: getColour("quiet") },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  const config = { displayModeBar: false, responsive: true };
  pendingDraws.push(() => Plotly.newPlot(plot, traces, { ...common, ...layout }, config));
}

// The score of a champion extends to the next champion, and the last one's to the end of the run.
function buildStepTraces(run, key, unit, colour, dash) {
  const champions = run.reigns.filter((champion) => champion[key]);
  if (!champions.length) return [];
  const points = [...champions, champions.at(-1)];
  const x = [...champions.map((champion) => champion.cost[unit]), run.cost[unit]];
  const getBandEdge = (side) => points.map((champion) => getBound(champion[key], side));
  const shared = { x, legendgroup: run.name + key };
  const band = { ...shared, mode: "lines", line: { width: 0, shape: "hv" }, hoverinfo: "skip", showlegend: false };
  // The last champion's band may have zero width, so its interval is also drawn as an error bar.
  const getBars = (side) => champions.map((champion, index) => (
    index === champions.length - 1 && Math.abs(getBound(champion[key], side) - champion[key].mean)) || null);
  return [
    { ...band, y: getBandEdge(-1) },
    { ...band, y: getBandEdge(1), fill: "tonexty", fillcolor: `${colour}${key === "public" ? "14" : "26"}` },
    {
      ...shared, y: getBandEdge(0), name: formatLabel(run, key), mode: "lines+markers", hoverinfo: "text",
      line: { color: colour, width: 2, shape: "hv", dash }, marker: { size: [...champions.map(() => 7), 0], opacity: 1 },
      error_y: { array: getBars(1), arrayminus: getBars(-1), symmetric: false, color: `${colour}90`, thickness: 1.5, width: 3 },
      text: points.map((champion) => formatLabel(run, `${champion.label}<br>${key} ${formatInterval(champion[key])}`)),
    },
  ];
}

// The range covers only the champions, because one outlier candidate would flatten every line.
function getScoreRange() {
  const scores = runs.flatMap((run) => run.reigns.flatMap((champion) => [champion.public, champion.holdout])).filter(Boolean);
  const means = scores.map((score) => score.mean);
  const [low, high] = [Math.min(...means), Math.max(...means)];
  const margins = scores.map((score) => score.margin ?? 0).sort((a, b) => a - b);
  const padding = Math.max((high - low) * 0.15, margins[margins.length >> 1] * 1.3);
  return padding ? [low - padding, high + padding] : undefined;
}

function addProgressChart(unit, title) {
  const traces = runs.flatMap((run, index) => [
    ...(unit === "candidates" ? [{
      x: run.dots.map((dot) => dot[0]), y: run.dots.map((dot) => dot[1]), name: "candidates", mode: "markers",
      marker: { color: isSingleRun ? getColour("quiet") : getRunColour(index), ...(run.dots.length < 300 ? FEW_DOTS : MANY_DOTS) },
      hoverinfo: "skip", showlegend: isSingleRun,
    }] : []),
    ...buildStepTraces(run, "public", unit, getRunColour(index), "solid"),
    ...buildStepTraces(run, "holdout", unit, getHoldoutColour(index), isSingleRun ? "solid" : "dot"),
    {
      x: run.lost.map((trial) => trial.cost[unit]), y: run.lost.map((trial) => trial.score), name: "lost trials",
      mode: "markers", marker: { symbol: "circle-open", size: 6, color: getHoldoutColour(index), opacity: 0.7 },
      text: run.lost.map((trial) => formatLabel(run, `generation ${trial.generation} lost at ${formatScore(run, trial.score)}`)),
      hoverinfo: "text", showlegend: isSingleRun,
    },
  ]);
  const directions = new Set(runs.map((run) => (run.direction === "maximize" ? "higher" : "lower")));
  const better = directions.size === 1 ? `score (${[...directions]} is better)` : "score";
  const xaxis = unit === "candidates" ? buildCandidateAxis() : buildAxis(title);
  const layout = { xaxis, yaxis: buildAxis(hasOnlySpeedups ? "speedup" : better, { range: getScoreRange(), ...scoreTicks }) };
  addChart("progress", `Score against ${unit === "candidates" ? unit : "cost"}`, traces, layout);
}

function addGapChart() {
  const traces = runs.flatMap((run, index) => buildStepTraces(run, "gap", "candidates", getRunColour(isSingleRun ? 3 : index), "solid"));
  const yaxis = buildAxis(hasOnlySpeedups ? "gap (%)" : "gap", { zeroline: true, zerolinecolor: getColour("quiet"), rangemode: "tozero" });
  const layout = { height: 170, showlegend: !isSingleRun, xaxis: buildCandidateAxis(), yaxis };
  if (traces.length) addChart("progress", "Gap between public and holdout", traces, layout, true);
}

function addLineageChart(run, index) {
  const byId = new Map(run.lineage.map((ancestor) => [ancestor.candidate, ancestor]));
  const links = run.lineage.filter((ancestor) => ancestor.parent).map((ancestor) => [byId.get(ancestor.parent), ancestor]);
  const getLinkCoordinates = (key) => links.flatMap(([parent, child]) => [parent[key], child[key], null]);
  const buildNodeTrace = (name, ancestors, marker) => ({
    x: ancestors.map((ancestor) => ancestor.generation), y: ancestors.map((ancestor) => ancestor.score), name, mode: "markers", marker,
    text: ancestors.map((ancestor) => `candidate ${ancestor.candidate}: ${formatScore(run, ancestor.score)}<br>${escapeHtml(ancestor.strategy)}`),
    hoverinfo: "text",
  });
  const line = { color: `${getRunColour(index)}70`, width: 1.5 };
  const xaxis = buildCountAxis("generation", Math.max(...run.lineage.map((ancestor) => ancestor.generation)));
  if (!links.length) return;
  addChart("lineage", isSingleRun ? "" : run.name, [
    { x: getLinkCoordinates("generation"), y: getLinkCoordinates("score"), mode: "lines", line, hoverinfo: "skip", showlegend: false },
    buildNodeTrace("ancestor", run.lineage.filter((ancestor) => !ancestor.promoted), { size: 7, color: "#fff", line }),
    buildNodeTrace("promoted", run.lineage.filter((ancestor) => ancestor.promoted), { size: 9, color: getRunColour(index) }),
  ], { height: 280, xaxis, yaxis: buildAxis("public score", scoreTicks) }, isSingleRun);
}

// One chart for each objective after the first, against the first.
function addFrontCharts(run, index) {
  if (!run.front) return;
  const { objectives: [[xName, xDirection], ...otherObjectives], points, dots } = run.front;
  const colour = getRunColour(index);
  const frontPoints = points.filter((point) => !point.is_dominated);
  const markers = {
    "had no trial": { size: 8, color: "#fff", line: { color: colour, width: 2 } },
    "did not win its trial": { size: 9, symbol: "x", color: colour },
    "won its trial": { size: 10, color: colour },
    champion: { size: 16, symbol: "star", color: getRunColour(index + 1) },
  };
  // The range covers only the front, because one outlier candidate would flatten it.
  const buildObjectiveAxis = (name, direction) => {
    const values = points.map((point) => point.metrics[name]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const range = high > low ? [low - (high - low) * 0.15, high + (high - low) * 0.15] : undefined;
    return buildAxis(`${escapeHtml(name)} (${direction === "maximize" ? "higher" : "lower"} is better)`, { range });
  };
  for (const [yName, yDirection] of otherObjectives) {
    const getCoordinates = (rows) => ({ x: rows.map((row) => row[xName]), y: rows.map((row) => row[yName]) });
    const describePoint = (point) => [
      `candidate ${point.candidate}: ${point.label}`,
      ...Object.entries(point.metrics).map(([name, value]) => `${escapeHtml(name)} ${formatNumber(value)}`),
    ].join("<br>");
    // With more than two objectives, a projection of the front is no staircase.
    const staircase = otherObjectives.length > 1 ? [] : [{
      ...getCoordinates(frontPoints.map((point) => point.metrics)), mode: "lines",
      line: { color: `${colour}70`, width: 1.5, shape: "hv" }, hoverinfo: "skip", showlegend: false,
    }];
    const pointTraces = Object.entries(markers).map(([name, marker]) => {
      const selected = points.filter((point) => point.label === name);
      return { ...getCoordinates(selected.map((point) => point.metrics)), name, mode: "markers", marker, text: selected.map(describePoint), hoverinfo: "text" };
    });
    const dotMarker = { color: getColour("quiet"), ...(dots.length < 300 ? FEW_DOTS : MANY_DOTS) };
    addChart("front", isSingleRun ? "" : run.name, [
      { ...getCoordinates(dots), name: "candidates", mode: "markers", marker: dotMarker, hoverinfo: "skip" },
      ...staircase,
      ...pointTraces,
    ], { height: 380, xaxis: buildObjectiveAxis(xName, xDirection), yaxis: buildObjectiveAxis(yName, yDirection) }, isSingleRun && otherObjectives.length === 1);
  }
}

function addFinalStageChart() {
  const isStageUsed = runs[0].fates.map((_, row) => runs.some((run) => run.fates[row][1]));
  const traces = runs.map((run, index) => {
    const rows = run.fates.filter((_, row) => isStageUsed[row]);
    return {
      type: "bar", orientation: "h", y: rows.map((row) => row[0]), x: rows.map((row) => row[1]),
      name: escapeHtml(run.name), marker: { color: getRunColour(index) }, hoverinfo: "skip",
      text: rows.map((row) => row[1].toLocaleString("en")), textposition: "outside", cliponaxis: false,
    };
  });
  const height = 70 + traces[0].y.length * (12 + 14 * runs.length);
  const yaxis = buildAxis("", { autorange: "reversed", showgrid: false, ticklabelstandoff: 8 });
  const xaxis = buildCountAxis("candidates", getMaximum((run) => Math.max(...run.fates.map((row) => row[1]))));
  const layout = { height, showlegend: !isSingleRun, xaxis, yaxis };
  if (isStageUsed.includes(true)) addChart("fates", "", traces, layout, true);
}

// A branch with only spec jobs has no scores.
if (runs.some((run) => run.reigns.length)) {
  addProgressChart("candidates", "candidates");
  if (runs.every((run) => run.priced)) addProgressChart("usd", "US dollars");
  else if (runs.every((run) => run.cost.tokens)) addProgressChart("tokens", "tokens");
  else if (runs.every((run) => run.cost.minutes)) addProgressChart("minutes", "minutes of running");
}
addGapChart();
runs.forEach(addFrontCharts);
runs.forEach(addLineageChart);
addFinalStageChart();
// Draw last, because each chart's width is known only when the grid is complete.
pendingDraws.forEach((draw) => draw());
