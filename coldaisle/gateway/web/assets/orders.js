// Hold, resume and clear: each says what it gives up, and takes a reason and the operator's token.

import { post, Refusal } from "./api.js";
import { byId, h, mark, show } from "./dom.js";
import { sentence, some } from "./words.js";

const dialog = byId("order"), form = dialog.querySelector("form"), confirm = byId("order-confirm");
let pending;

const TERMS = {
  hold: ({ step }) => ["Hold coldaisle?", "Hold and hand back", [
    "Every setpoint, fan, pump, power cap, clock ceiling and router weight goes back, at once, to what coldaisle found, unless a power budget, a limit, a trip or the dew point forbids it.",
    step?.unguarded.length > 0 && h("b", `These cannot carry their GPUs flat out, so caps stay: ${some(step.unguarded)}.`),
    "During the hold coldaisle still caps GPUs to protect the hall, but takes no cooling unit.",
    "The hold lasts through a restart, until you end it. Other people's holds stand apart from it.",
  ]],
  resume: ({ active, holds }, id) => ["End this hold?", "Resume", [
    ...holds.filter((hold) => hold.id === id).map((hold) => [h("bdi", hold.who), " held it: ", h("bdi", hold.why || "no reason given")]),
    !active ? "This gateway runs in shadow, so it will still write nothing."
      : holds.length > 1 ? "The hall stays held until the other holds have ended too."
        : h("b", "coldaisle will write to the hall again. Make sure that nobody is working on it."),
  ]],
  resumePart: ({ part_holds }, id) => ["End this hold?", "Resume", part_holds.filter((hold) => hold.id === id).flatMap((hold) => [
    [h("bdi", hold.who), " held ", h("bdi", hold.key), ": ", h("bdi", hold.why || "no reason given")],
    h("b", "coldaisle may write to it again. Make sure that nobody is working on it."),
  ])],
  clear: (_, trip) => ["Clear this trip?", "Clear", [
    h("b", trip),
    "coldaisle may then raise heat and power there again. A trip whose cause is still there stays latched.",
  ]],
};

function showProblems(problems) {
  show(byId("order-problems"), h("ul.plain", problems.map((text) => h("li", mark("critical"), h("span", sentence(text))))));
}

/** With `demoToken`, the visitor has nothing to type. */
export function askOrder(name, status, subject, demoToken) {
  const [title, verb, terms] = TERMS[name](status, subject), { why, who, token } = form.elements;
  // Named, so that a dialog left open cannot end a later hold.
  const order = name === "resumePart" ? "resume" : name;
  pending = { name: order, fields: { resume: { hold: subject }, clear: { trip: subject } }[order] };
  show(byId("order-title"), title);
  show(byId("order-terms"), terms.filter(Boolean).map((term) => h("p", term)));
  show(confirm, verb);
  showProblems([]);
  why.value = demoToken ? "trying the demo" : "";
  if (demoToken) [who.value, token.value] = ["a visitor", demoToken];
  token.parentElement.hidden = Boolean(demoToken);
  dialog.showModal();
}

async function give({ name, fields }) {
  const { why, who, token } = form.elements;
  try {
    return (await post(name, { why: why.value, who: who.value, ...fields }, token.value)).problems;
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
