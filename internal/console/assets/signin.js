import { call } from "./api.js";
import { h, show } from "./dom.js";
import { field, note, problem } from "./parts.js";

// tokenIn takes a token as it is, or out of a context file such as admin.json.
function tokenIn(text) {
  const token = (text.match(/"token"\s*:\s*"([^"]*)"/)?.[1] ?? text).trim();
  if (!/^[!-~]+$/.test(token)) throw new Error("that is not a token; paste the value of \"token\", or the whole file that has it");
  return token;
}

export const signIn = async (text) => call("POST", "session", { token: tokenIn(text) });

export function signInPage(reason, signedIn) {
  const failure = h("div", reason && note("warn", reason));
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.token.value).then(signedIn, (error) => show(failure, problem(error)));
  };
  return h("main.signin", h("form.card.stack", { onsubmit },
    h("h1.brand", h("img", { src: "assets/icon.svg", alt: "" }), "Sluice"),
    field("Token", { name: "token", type: "password", required: true, autocomplete: "current-password" }),
    failure,
    h("button.primary", { type: "submit" }, "Sign in"),
    h("p.quiet", "Paste the server's ", h("code", "admin.json"), ", or a token that an admin has made with"),
    h("pre.excerpt", "sluice tokens create NAME --role read")));
}
