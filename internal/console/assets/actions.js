// What an admin can do. Each action says what will happen, and waits for a yes.

import { post } from "./api.js";
import { h, show } from "./dom.js";
import { field, note, problem } from "./parts.js";
import { link, refresh } from "./route.js";
import { changesOf } from "./views/history.js";
import { count, few } from "./words.js";

// action is a button for an admin, and nothing for anyone else. The server checks that too.
export const action = (app, title, onclick) => app.session.role === "admin" && h("button.action", { type: "button", onclick }, title);

function announce(text) {
  const notice = h("div.notice", text);
  document.getElementById("notices").append(notice);
  setTimeout(() => notice.remove(), 8000);
}

// confirm opens a dialog. body may be a promise, and perform returns what to announce.
async function confirm(title, verb, body, perform) {
  const [content, failure] = [h("div.stack", h("p.quiet", "Working out what this would change…")), h("div")];
  const yes = h("button.danger", { type: "submit", disabled: true }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    yes.disabled = true;
    try {
      announce(await perform(Object.fromEntries(new FormData(event.target))));
      dialog.close();
      refresh();
    } catch (error) {
      if (error.status === 0) error.message += ", so this may or may not have been done; see the history";
      show(failure, problem(error));
      if (!dialog.open) announce(`Failed: ${error.message}`);
      yes.disabled = false;
    }
  };
  const cancel = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel");
  const dialog = h("dialog", { "aria-label": title }, h("form.stack", { onsubmit }, h("h2", title), content, failure, h("div.buttons", cancel, yes)));
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  try {
    show(content, await body);
    yes.disabled = false;
    content.querySelector("input[required]")?.focus();
  } catch (error) {
    show(content, problem(error));
  }
}

export const skip = (name) => confirm(`Skip ${name}?`, "Skip it", [
  h("p", `The rollout stops waiting for ${name}, and flows that are held for it open.`),
  note("warn", `Until ${name} next connects, a flow that crosses it may pass although both revisions deny it.`),
], async () => {
  await post(`devices/${encodeURIComponent(name)}/skip`);
  return `Skipped ${name}.`;
});

export const accept = (group) => confirm(`Accept the held result for ${group.name}?`, "Accept it", [
  h("p", `The group goes from ${count(group.ranges, "range")} to ${count(group.suspect_ranges, "range")}, at once and on every device that uses it.`),
  note("warn", `It was held back because ${group.reason}.`),
], async () => `Group ${group.name} has ${count((await post(`groups/${encodeURIComponent(group.name)}/accept`)).ranges, "range")} now.`);

const hour = 3600e9;
const words = (text) => text.split(/[\s,]+/).filter(Boolean);
const unheard = (names) => (names.length ? ` Not yet in force on ${few(names)}.` : "");

export const block = (address = "") => confirm("Block an address?", "Block it", [
  h("p", "It is shut out at once, ahead of every rule, and its open connections are cut."),
  field("Address, prefix or range", { name: "addresses", value: address, required: true, placeholder: "203.0.113.7" }),
  h("label.field", h("span", "For"), h("select", { name: "for" },
    [["1 hour", hour], ["1 day", 24 * hour], ["1 week", 168 * hour], ["Until it is lifted", 0]].map(([title, value]) => h("option", { value }, title)))),
  field("Devices", { name: "devices", placeholder: "All, or names and label=value" }),
  field("Reason", { name: "message", maxlength: 256, placeholder: "For the history" }),
], async (form) => {
  const devices = words(form.devices);
  const { blocks } = await post("block", { addresses: words(form.addresses), devices: devices.length ? devices : undefined, for: Number(form.for), message: form.message });
  return `Blocked ${few(blocks.map((b) => b.address))}.${unheard([...new Set(blocks.flatMap((b) => b.waiting_for))])}`;
});

export const unblock = (b) => confirm(`Lift the block of ${b.address}?`, "Lift it",
  h("p", `The policy alone decides about this address again, on ${few(b.devices) || "every device"}.`),
  async () => {
    const lifted = await post("unblock", { addresses: [b.address], devices: b.devices.length ? b.devices : undefined });
    const still = lifted.remaining.length ? ` It is still covered by ${few(lifted.remaining.map((other) => other.address))}.` : "";
    return `Lifted the block of ${b.address}.${still}${unheard(lifted.waiting_for)}`;
  });

export function rollBack(revision) {
  const planned = post("plan", { rollback: revision });
  const brief = (list) => ({ flows: list.slice(0, 20), total: list.length });
  const body = planned.then((plan) => [
    h("p", plan.revision === plan.base_revision ? "That is the same as the newest revision, so nothing changes."
      : `Its policy and settings are rolled out again as revision ${plan.revision}${plan.staged ? ", closing first and opening afterwards" : ""}.`),
    plan.warnings.slice(0, 5).map((w) => note("warn", `${w.file}:${w.line}: ${w.message}`)),
    plan.offline.length > 0 && note("warn", `Offline, and so holding up the rollout: ${few(plan.offline)}.`),
    plan.removed_devices.length > 0 && note("warn", `Devices that leave the policy: ${few(plan.removed_devices)}.`),
    plan.changed_live_groups.length > 0 && note("warn", `Live groups with other members: ${few(plan.changed_live_groups)}.`),
    changesOf({ ...plan, opened: brief(plan.opened), closed: brief(plan.closed), translated: brief(plan.translated) }, ["Opens", "Closes"]),
    field("Message", { name: "message", maxlength: 4096, placeholder: "For the history" }),
  ]);
  return confirm(`Roll back to revision ${revision}?`, "Roll back", body, async ({ message }) => {
    // If someone has applied a policy meanwhile, the plan on the screen is not what would happen.
    const done = await post("apply", { rollback: revision, message, if_revision: (await planned).base_revision });
    location.hash = link("rollout");
    return done.revision === done.base_revision ? "Nothing changed." : `Revision ${done.revision} is rolling out.`;
  });
}
