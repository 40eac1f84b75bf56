// Hold, resume and clear: each says what it gives up, and takes a reason and the operator's token.

import { post, Refusal } from "./api.js";
import { byId, h, mark, show } from "./dom.js";
import { sentence, some } from "./words.js";

const dialog = byId("order"), form = dialog.querySelector("form"), confirm = byId("order-confirm");
let pending;

const TERMS = {
  hold: ({ step }) => ["Hold coldaisle?", "Hold and hand back", [
    "Every setpoint, fan, pump, power cap, clock ceiling and router weight goes back, at once, to what coldaisle found.",
    h("b", "Until someone resumes, coldaisle protects nothing: it reports heat, trips and power limits, but does not act on them."),
    step?.unguarded.length > 0 && [mark("warning"), h("b", ` Flat out, these would exceed their power limit, and only a breaker would stop them: ${some(step.unguarded)}.`)],
    "The equipment's own protection stays on. The hold lasts through a restart.",
  ]],
  resume: ({ active, hold }) => ["Resume?", "Resume", [
    [h("bdi", hold.who), " held it: ", h("bdi", hold.why || "no reason given")],
    active ? h("b", "coldaisle will write to the hall again. Make sure that nobody is working on it.") : "This gateway runs in shadow, so it will still write nothing.",
  ]],
  clear: (_, trip) => ["Clear this trip?", "Clear", [
    h("b", trip),
    "coldaisle may then raise heat and power there again. A trip whose cause is still there stays latched.",
  ]],
};

function showProblems(problems) {
  show(byId("order-problems"), h("ul.plain", problems.map((text) => h("li", mark("critical"), h("span", sentence(text))))));
}

/** With `demoToken`, the visitor has nothing to type. */
export function askOrder(name, status, trip, demoToken) {
  const [title, verb, terms] = TERMS[name](status, trip), { why, who, token } = form.elements;
  pending = { name, trip };
  show(byId("order-title"), title);
  show(byId("order-terms"), terms.filter(Boolean).map((term) => h("p", term)));
  show(confirm, verb);
  showProblems([]);
  why.value = demoToken ? "trying the demo" : "";
  if (demoToken) [who.value, token.value] = ["a visitor", demoToken];
  token.parentElement.hidden = Boolean(demoToken);
  dialog.showModal();
}

async function give({ name, trip }) {
  const { why, who, token } = form.elements;
  try {
    return (await post(name, { why: why.value, who: who.value, trip }, token.value)).problems;
  } catch (error) {
    if (error instanceof Refusal) return [`refused: ${error.message}`];
    return [`no answer came, so the order may not have been carried out. On the gateway's machine, run: coldaisle ${name}`];
  }
}

export function takeOrders(onAnswer) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    show(byId("order-problems"), h("p", "Sent. Waiting until it is carried out…"));
    const problems = await give(pending);
    confirm.disabled = false;
    showProblems(problems);
    if (problems.length) {
      // Even if it was closed meanwhile.
      if (!dialog.open) dialog.showModal();
    } else {
      dialog.close();
    }
    onAnswer();
  });
  // A screen that is left open must not keep the credential.
  dialog.addEventListener("close", () => (form.elements.token.value = ""));
}
