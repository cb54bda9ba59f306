// The frame, and the one loop: ask the server, draw the view that the address names, wait, and again.

import { call, get } from "./api.js";
import { h, show, svg } from "./dom.js";
import { card, empty, noPolicy, note, problem, state } from "./parts.js";
import { here, link } from "./route.js";
import { signIn, signInPage } from "./signin.js";
import { denied } from "./views/denied.js";
import { explain } from "./views/explain.js";
import { fleet } from "./views/fleet.js";
import { groups } from "./views/groups.js";
import { history } from "./views/history.js";
import { policy } from "./views/policy.js";
import { rollout } from "./views/rollout.js";
import { capital, clock, number, sentence } from "./words.js";

// Each view is a function from the app's state to its nodes. The path is its icon.
const views = new Map([
  ["fleet", [fleet, "M3 4h14v5H3zM3 11h14v5H3zM6 6.500h.01M6 13.500h.01"]],
  ["rollout", [rollout, "M3 10h11M10 6l4 4-4 4M17 4v12"]],
  ["policy", [policy, "M3 3h14v14H3zM3 8h14M8 3v14"]],
  ["explain", [explain, "M9 3a6 6 0 1 0 0 12A6 6 0 0 0 9 3zM13.500 13.500L17 17"]],
  ["history", [history, "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM10 6v4l3 2"]],
  ["groups", [groups, "M10 3l7 4-7 4-7-4zM3 12l7 4 7-4"]],
  ["denied", [denied, "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM5 5l10 10"]],
]);

const root = document.getElementById("app");
const [side, alert] = [h("aside.side"), h("div.alert")];
const page = h("div.page");
const main = h("main", { tabindex: -1 }, alert, page);
const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to the content");

let session, summary, timer;
// turn numbers the drawings, so that a slow answer never covers a later one. drawn says which is on the screen.
let turn = 0;
let drawn = {};

const themes = ["auto", "light", "dark"];

function setTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = themes.includes(theme) ? theme : "auto";
}

function drawSide(lost) {
  const marks = summary && {
    fleet: summary.troubled_devices > 0 && h("span.badge.bad", { title: "In trouble" }, number(summary.troubled_devices)),
    rollout: summary.stage !== "done" && h("span.badge.busy", summary.stage),
    groups: summary.stale_groups > 0 && h("span.badge.warn", { title: "Stale" }, number(summary.stale_groups)),
  };
  const nextTheme = () => {
    setTheme(themes[(themes.indexOf(localStorage.theme) + 1) % themes.length]);
    drawSide(lost);
  };
  const signOut = () => call("DELETE", "session").then(() => location.reload(), fail);
  show(side,
    h("a.brand", { href: link("fleet") }, h("img", { src: "assets/icon.svg", alt: "" }), "Sluice"),
    h("nav", { "aria-label": "Views" }, [...views].map(([name, [, d]]) =>
      h("a", { href: link(name), "aria-current": name === here().view && "page" },
        svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d })), h("span", capital(name)), marks?.[name]))),
    h("div.summary", summary?.revision > 0 && [
      state(lost ? "unknown" : summary.stage === "done" ? "converged" : "changing"),
      h("div.quiet", `Revision ${summary.revision} · generation ${summary.generation}`),
    ]),
    h("div.account",
      h("div.who", h("strong", session.name), " ", session.name !== session.role && h("span.quiet", session.role)),
      h("button.link", { onclick: nextTheme }, `Theme: ${localStorage.theme}`), h("button.link", { name: "sign-out", onclick: signOut }, "Sign out")));
}

function fail(error) {
  if (error.status === 401) return askForToken("Your session is over. Sign in again.");
  const old = drawn.hash === location.hash && drawn.at;
  show(alert, old ? note("bad", sentence(error.message), ` This page is as of ${clock(old)}. Trying again.`) : problem(error));
  if (!old) page.replaceChildren();
}

// reveal scrolls to what an address points at, unless that begins in view or someone is typing.
function reveal(target) {
  const top = target?.getBoundingClientRect().top ?? 0;
  if ((top < 0 || top > innerHeight - 120) && !document.activeElement.matches("input")) target.scrollIntoView({ block: target.dataset.reveal });
}

async function draw() {
  clearTimeout(timer);
  if (!session) return;
  const [mine, start, place, hash] = [++turn, Date.now(), here(), location.hash];
  const [view] = views.get(place.view) ?? [() => card("", empty("There is no such page", "Choose one from the menu."))];
  main.setAttribute("aria-busy", hash !== drawn.hash);
  if (hash !== drawn.hash) drawSide();
  try {
    summary = await get("rollout");
    const content = summary.revision > 0 ? await view({ ...place, session, summary }) : noPolicy();
    if (mine !== turn) return;
    const [path, sheet] = [link(place.view, place.name), place.params.page ?? place.params.before];
    if (path !== drawn.path && !(place.view === "history" && drawn.view === "history")) {
      page.replaceChildren();
      scrollTo(0, 0);
      if (!side.contains(document.activeElement) && drawn.path) main.focus({ preventScroll: true });
    }
    if (sheet !== drawn.sheet) scrollTo(0, 0);
    show(page, content);
    show(alert);
    drawSide();
    if (hash !== drawn.hash) reveal(page.querySelector("[data-reveal]"));
    document.title = [place.name, capital(place.view), "Sluice"].filter(Boolean).join(" · ");
    drawn = { hash, path, sheet, view: place.view, at: Date.now() };
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === undefined) console.error(error);
    drawSide(!(error.status >= 400 && error.status < 500));
    fail(error);
  }
  main.setAttribute("aria-busy", false);
  // A view that is slow to answer is asked less often, and one that nobody sees not at all.
  timer = setTimeout(() => document.hidden || draw(), Math.min(Math.max(1000, 5 * (Date.now() - start)), 15_000));
}

function enter(signedIn) {
  session = signedIn;
  root.replaceChildren(skip, side, main);
  draw();
}

function askForToken(reason) {
  [session, summary, drawn] = [null, null, {}];
  turn++;
  page.replaceChildren();
  document.querySelector("dialog")?.close();
  document.title = "Sign in · Sluice";
  root.replaceChildren(signInPage(reason, enter));
  root.querySelector("input").focus();
}

// The demo's address has a token after the "#", which browsers send to nobody. Only loopback takes
// one, so that no link to a real server can sign its reader in as someone else.
async function start() {
  const token = location.hash.match(/^#token=(.*)/)?.[1];
  if (token) window.history.replaceState(null, "", link("fleet"));
  try {
    enter(await (token && location.hostname === "127.0.0.1" ? signIn(token) : get("session")));
  } catch (error) {
    askForToken((token || error.status !== 401) && sentence(error.message));
  }
}

addEventListener("hashchange", () => {
  document.querySelector("dialog")?.close();
  if (location.hash.startsWith("#token=")) start();
  else draw();
});
addEventListener("refresh", draw);
document.addEventListener("visibilitychange", () => document.hidden || draw());
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  page.querySelector("input")?.select();
  page.querySelector("input")?.focus();
});
setTheme(localStorage.theme);
start();
