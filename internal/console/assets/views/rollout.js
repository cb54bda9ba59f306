import { action, skip } from "../actions.js";
import { h, svg } from "../dom.js";
import { badge, card, deviceLink, empty, flows, heading, moves, note, quiet, rest, state, table } from "../parts.js";
import { link } from "../route.js";
import { count, number, since, some } from "../words.js";

const phases = ["converged", "opening", "holding", "closing", "applying"];

export function rollout(app) {
  const r = app.summary;
  const done = r.stage === "done";
  const taking = phases.reduce((sum, phase) => sum + (r.phases[phase] ?? 0), 0);
  const about = done ? `Revision ${r.revision} has converged, in generation ${r.generation}.`
    : `Revision ${r.revision} has been rolling out for ${since(r.since)}, and is in generation ${r.generation}.`;
  const title = heading("Rollout", about, h("a.button", { href: link("history", r.revision) }, "What it changes"));
  if (taking === 0) return [title, card("", empty("Nobody to roll out to", "No machine has joined yet.", "sluice enroll DEVICE"))];
  return [
    title,
    card("", stages(r, taking), bar(r, taking)),
    moves(r.moves),
    r.waived.total > 0 && note("warn", `The guarantee is waived for flows that cross ${some(r.waived)}, skipped until next connected.`),
    r.coarse && note("warn", "The exact hold is past its budget, so more openings wait than are listed. Nothing that is open is affected."),
    !done && h("div.columns",
      card(["Waiting for ", h("span.count", number(r.awaited_total))], r.awaited.length ? awaited(app) : empty("Nobody", "The next generation is being issued.")),
      card(["Held flows ", h("span.count", number(r.held.total))], r.held.total ? flows(r.held, "busy", "=") : empty("None listed", r.coarse ? "The hold is too costly to list." : "No opening has to wait."))),
    card("Steps", r.steps.length === 0 ? empty("No device had anything to change", "The next policy that you apply shows here as it spreads.") : table([
      ["Generation", (s) => s.generation, "number titled narrow"], ["Phase", (s) => state(s.phase), "narrow"], ["Devices", (s) => some(s.devices, 8)],
    ], r.steps.toReversed())),
  ];
}

function stages(r, taking) {
  const confirmed = `${number(Math.max(taking - r.awaited_total - r.waived.total, 0))} of ${count(taking, "device")} confirmed`;
  const list = r.staged && r.stage !== "apply" ? [
    ["close", "Close", "Every device is sent what it must close."],
    ["confirm", "Confirm", "Openings stay held until the closings are confirmed."],
    ["open", "Open", "The holds are lifted."],
  ] : r.stage === "done" && !r.steps.some((s) => s.phase === "applying") ? []
    : [["apply", "Apply", "Nothing needs holding, so each device changes in one step."]];
  list.push(["done", "Converged", r.waived.total ? "Every device but the skipped runs the revision." : "Every device runs the revision."]);
  const at = list.findIndex(([key]) => key === r.stage);
  return h("ol.stages", list.map(([key, title, about], i) => {
    const past = i < at || r.stage === "done";
    return h("li", { class: past ? "past" : i === at && "now", "data-stage": key, "aria-current": i === at && "step" },
      h("span.step", { "aria-hidden": "true" }, past ? "✓" : i + 1), h("strong", title), h("p.quiet", about), i === at && !past && h("p.progress", confirmed));
  }));
}

function bar(r, taking) {
  const present = phases.filter((phase) => r.phases[phase]);
  // Even one device among thousands gets a width that can be seen.
  const widths = present.map((phase) => Math.max(r.phases[phase] / taking, 0.01));
  const sum = (list) => list.reduce((a, b) => a + b, 0);
  return h("div.spread",
    svg("svg.bar", { viewBox: `0 0 ${sum(widths)} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
      present.map((phase, i) => svg("rect", { class: phase, x: sum(widths.slice(0, i)), width: widths[i], height: 1 }))),
    h("div.row", present.map((phase) => h("a.key", { class: phase, href: link("fleet", "", { search: phase }) }, `${number(r.phases[phase])} ${phase}`))));
}

function awaited(app) {
  const r = app.summary;
  const why = (d) => (d.error ? badge("failed") : d.paused ? badge("paused") : d.online ? quiet("connected") : badge("offline"));
  return [
    table([
      ["Device", (d) => [deviceLink(d.name), d.error && h("div.quiet", d.error)], "lead"],
      ["State", (d) => h("span.row", state(d.phase), why(d)), "number"],
      ["For", (d) => d.since && since(d.since), "number"],
      ["", (d) => action(app, "Skip…", () => skip(d.name)), "number"],
    ], r.awaited.slice(0, 12), (d) => d.name),
    rest(Math.min(r.awaited.length, 12), r.awaited_total, "device"),
  ];
}
