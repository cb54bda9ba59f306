import { action, rollBack } from "../actions.js";
import { get, lastOf } from "../api.js";
import { h } from "../dom.js";
import { card, empty, facts, flows, heading, moves, note, nothing, problem, quiet, table, tabs, when } from "../parts.js";
import { link, linkWith } from "../route.js";
import { number, some } from "../words.js";

const changesIn = lastOf((revision) => get(`revisions/${revision}`));

const summaryOf = (e) => e.message || { rollback: `Back to revision ${e.subject}`, settings: `settings ${e.subject}` }[e.action] || quiet("No message");

export async function history(app) {
  const everything = app.name === "events";
  const { events, more } = await get("events", { revisions: !everything, before: app.params.before, limit: everything ? 50 : 15 });
  const pager = (more || app.params.before) && h("div.foot.pager",
    h("a.button", { href: !!app.params.before && linkWith({ before: "" }) }, "Newest"), h("a.button", { href: more && linkWith({ before: events.at(-1).position }) }, "Older"));
  return [
    heading("History", "Who did what, and what it opened and closed.",
      tabs("Kinds of event", [["Revisions", link("history"), !everything], ["All events", link("history", "events"), everything]])),
    everything ? card("", log(events), pager) : await revisions(app, events, pager),
  ];
}

const log = (events) => table([
  ["Action", (e) => [h("strong", e.action), " ", e.subject], "lead"],
  ["Message", (e) => e.message ?? nothing(), "wide"],
  ["By", (e) => e.author, "titled"],
  ["Revision", (e) => (e.revision ? h("a", { href: link("history", e.revision) }, e.revision) : nothing()), "number titled"],
  ["When", (e) => when(e.time), "number"],
], events, (e) => e.position);

async function revisions(app, events, pager) {
  const chosen = parseInt(app.name) || events[0]?.revision || app.summary.revision;
  const event = events.find((e) => e.revision === chosen);
  const changes = await changesIn(chosen).catch((error) => {
    if (error.status !== 404 && error.status !== 500) throw error;
    return error;
  });
  return h("div.revisions",
    card("", h("ol.picks", events.map((e) => h("li", h("a", { href: link("history", e.revision, app.params), "aria-current": e.revision === chosen && "true" },
      h("span.ordinal", e.revision), h("span.message", summaryOf(e)), quiet(e.author, " · ", when(e.time)))))), pager),
    changes instanceof Error ? problem(changes) : h("div.stack", { "data-reveal": !!app.name && "start" },
      card([h("span.grow", `Revision ${chosen}`), h("a.button", { href: link("policy", "text", { revision: chosen }) }, "Text"),
        chosen < app.summary.revision && action(app, "Roll back to this…", () => rollBack(chosen))],
      facts(
        ["Message", event?.message && h("span.lines", event.message)],
        ["Made by", event && `${event.author}, ${new Date(event.time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" })}`],
        ["Command", event?.subject && h("code", `${event.action} ${event.subject}`)],
        ["Changes on", some(changes.changed_devices)], ["New devices", some(changes.added_devices)], ["Removed devices", some(changes.removed_devices)],
        ["Redefined groups", some(changes.changed_live_groups)], ["Other bridges on", some(changes.changed_bridges)])),
      chosen === 1 ? card("", empty("The first revision", ["There is none to compare it with. See what the ", h("a", { href: link("policy") }, "policy"), " permits now."])) : changesOf(changes, ["Opened", "Closed"])));
}

// changesOf lists the flows of a revision or of a plan.
export function changesOf(c, [opened, closed]) {
  const kinds = [[opened, c.opened, "good", "+"], [closed, c.closed, "bad", "−"], ["Translated differently", c.translated, "warn", "~"]].filter(([, list]) => list.total > 0);
  return [
    moves(c.moves),
    c.incomplete ? note("warn", "The flows that open and close were too costly to list.") : kinds.length === 0 && note("plain", "No flow opens or closes on a device that both revisions have."),
    kinds.map(([title, list, tone, mark]) => card([`${title} `, h("span.count", number(list.total))], flows(list, tone, mark))),
  ];
}
