import { accept, action } from "../actions.js";
import { get, lastOf } from "../api.js";
import { h, svg } from "../dom.js";
import { badge, card, empty, facts, filter, heading, note, nothing, quiet, rest, state, table, when } from "../parts.js";
import { link } from "../route.js";
import { count, few, number } from "../words.js";

const maxRows = 200;

const condition = (g) => (g.suspect_ranges != null ? badge("held back") : g.stale ? badge("stale") : g.type === "static" ? quiet("fixed") : state("fresh"));
const acceptance = (app, g) => g.suspect_ranges != null && action(app, "Accept…", () => accept(g));
const membersOf = lastOf(async (name, _checksum) => (await get(`groups/${encodeURIComponent(name)}`)).members ?? []);

export async function groups(app) {
  const all = (await get("groups")).groups;
  if (app.name) return group(app, all.find((g) => g.name === app.name));
  const search = (app.params.search ?? "").toLowerCase();
  const found = all.filter((g) => `${g.name} ${g.type} ${g.source}`.toLowerCase().includes(search)).sort((a, b) => b.stale - a.stale);
  return [
    heading("Groups", "Named sets of addresses. Their members change without touching a rule.", filter("search", app.params, "Search groups")),
    card("", all.length === 0 ? empty("The policy has no groups", "Add one, and name it in a rule as net:+cdn.", "groups: {cdn: {type: asn, members: AS64500}}")
      : found.length === 0 ? empty("No group matches", "Try part of a name, a type or a source.") : table([
        ["Group", (g) => [h("a.name", { href: link("groups", g.name) }, g.name), " ", quiet(g.type)], "lead"],
        ["State", condition],
        ["Ranges", (g) => number(g.ranges), "number titled"],
        ["Size over time", (g) => chart(g, 140, 24, false) ?? nothing(), "optional"],
        ["Source", (g) => h("span.mono.clipped", { title: g.source }, g.source), "wide"],
        ["Refreshed", (g) => (g.refreshed ? when(g.refreshed) : nothing()), "titled"],
        ["", (g) => acceptance(app, g), "number"],
      ], found.slice(0, maxRows), (g) => g.name), rest(maxRows, found.length, "group")),
  ];
}

// chart draws the size after each remembered change, as steps up to now. Its floor is zero.
function chart(g, width, height, labelled) {
  const points = g.changes.filter((c) => c.ranges != null).map((c) => [Date.parse(c.at), c.ranges]).reverse();
  if (points.length === 0) return null;
  const [left, top, bottom] = labelled ? [72, 10, height - 24] : [0, 2, height - 1];
  const [start, most] = [points[0][0], Math.max(...points.map(([, size]) => size), 1)];
  const end = Math.max(Date.now(), points.at(-1)[0] + 1);
  const x = (time) => (left + ((time - start) / (end - start)) * (width - left)).toFixed(1);
  const y = (size) => (bottom - (size / most) * (bottom - top)).toFixed(1);
  const line = `${points.map(([time, size], i) => (i ? `H${x(time)}V${y(size)}` : `M${left} ${y(size)}`)).join("")}H${width}`;
  return svg("svg.chart", { class: labelled && "large", viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": `Ranges over time: ${points.map(([, size]) => size).join(", ")}` },
    svg("path.area", { d: `${line}V${bottom}H${left}z` }), svg("path.line", { d: line }),
    labelled && [
      [0, most].map((size) => svg("text.end", { x: left - 8, y: Number(y(size)) + 4 }, number(size))),
      svg("text", { x: left, y: height - 4 }, new Date(start).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" })),
      svg("text.end", { x: width, y: height - 4 }, "now"),
    ]);
}

async function group(app, g) {
  const back = h("a.back", { href: link("groups") }, "← Groups");
  if (!g) return [back, card("", empty(`There is no group ${app.name}`, "It may have left the policy."))];
  const members = (await membersOf(g.name, g.checksum)).filter((member) => member.includes(app.params.search ?? ""));
  return [
    back,
    heading(g.name, `A group of type ${g.type}, with ${count(g.ranges, "range")}.`, acceptance(app, g)),
    g.stale && note("warn", g.suspect_ranges != null ? `A result of ${count(g.suspect_ranges, "range")} is held back: ` : "The last refresh failed: ", g.reason, ". The group keeps its last members."),
    h("div.columns",
      card("State", facts(
        ["State", condition(g)], ["Definition", h("span.mono", few(g.definition, undefined, 8))], ["Source", h("span.mono", g.source)],
        ["Ranges", `${number(g.ipv4_ranges)} of IPv4, ${number(g.ipv6_ranges)} of IPv6`],
        ["Refreshed", g.refreshed && when(g.refreshed)], ["Next refresh", g.next_refresh && when(g.next_refresh)])),
      g.changes.length > 0 && card("Size over time", chart(g, 560, 170, true), table([
        ["Changed", (c) => when(c.at)], ["Added", (c) => number(c.added), "number titled"], ["Removed", (c) => number(c.removed), "number titled"],
        ["Ranges", (c) => (c.ranges == null ? nothing() : number(c.ranges)), "number titled"],
      ], g.changes))),
    card([h("span.grow", "Members"), filter("search", app.params, "Members that contain")],
      members.length ? h("ul.members", members.slice(0, maxRows).map((member) => h("li", member))) : empty("None", g.ranges ? "No member is written like that." : "An empty group matches nothing."),
      rest(maxRows, members.length, "member")),
  ];
}
