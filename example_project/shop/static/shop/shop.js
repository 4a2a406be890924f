const byId = (id) => document.getElementById(id);
const shop = byId("shop").dataset;
const [UNITS, BUYERS] = [Number(shop.units), Number(shop.buyers)];

// A browser opens six connections to a host, and polling needs one of them.
const BUYERS_AT_ONCE = 5;
const POLL_MS = 200;
const MESSAGE_MS = 6000;
const ERRORS = {
  404: "This product has been deleted. Reload the page.",
  409: "The checkout is busy. Try again in a moment.",
  503: "A service that the shop needs is not answering, so nothing was done.",
};

// The rush that is under way, and the supply that a delivery will raise.
let rush = null;
let suppliedBeforeDelivery = null;
let messageTimer;

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function plural(count, word) {
  return `${count} ${word}${count === 1 ? "" : "s"}`;
}

async function ask(url, options) {
  const response = await fetch(url, { cache: "no-store", ...options }).catch(() => {
    throw new Error("The shop cannot be reached.");
  });
  if (!response.ok && response.status !== 410) {
    throw new Error(ERRORS[response.status] ?? `The shop answered ${response.status}.`);
  }
  return response.json();
}

function post(url) {
  // From the cookie, since signing in to the admin changes it.
  const token = document.cookie.match(/(?:^|; )csrftoken=([^;]*)/)?.[1];
  return ask(url, { method: "POST", headers: { "X-CSRFToken": token } });
}

function say(text, { stays = false } = {}) {
  byId("message").textContent = text;
  clearTimeout(messageTimer);
  if (!stays) messageTimer = setTimeout(() => (byId("message").textContent = ""), MESSAGE_MS);
}

function showFigures(card, status) {
  for (const figure of card.querySelectorAll("[data-figure]")) {
    figure.textContent = status?.[figure.dataset.figure] ?? "–";
    figure.classList.toggle("bad", figure.dataset.figure === "oversold" && status?.oversold > 0);
  }
  const stateOf = (order) => (order >= (status?.sold ?? 0) ? "" : order < UNITS ? "sold" : "oversold");
  const squares = Array.from({ length: BUYERS }, (_, order) => element("i", { className: stateOf(order) }));
  card.querySelector(".units")?.replaceChildren(...squares);
}

function showLocks(locks) {
  byId("no-locks").hidden = locks?.length !== 0;
  byId("locks").replaceChildren(
    ...(locks ?? []).map((lock) => {
      const row = element("tr");
      for (const textContent of [lock.name, `process ${lock.process}`, lock.waiters]) {
        row.append(element("td", { textContent }));
      }
      return row;
    }),
  );
}

// Returns what is wrong, or "".
async function refresh() {
  const watched = rush;
  const status = await ask(watched?.status ?? shop.status);
  if (watched === rush) showFigures(watched?.card ?? byId("shelf"), status);
  showLocks(status.locks);
  if (!watched && suppliedBeforeDelivery !== null && status.supplied > suppliedBeforeDelivery) {
    suppliedBeforeDelivery = null;
    say("The delivery has arrived.");
  }
  return status.locks ? "" : "The lock store is not answering. Until it does, nothing that needs the lock is sold.";
}

async function poll() {
  if (!document.hidden) {
    const trouble = await refresh().catch((error) => error.message);
    if (byId("trouble").textContent !== trouble) byId("trouble").textContent = trouble;
    byId("trouble").hidden = !trouble;
  }
  setTimeout(poll, POLL_MS);
}

function onClick(button, action, report) {
  const disableButtons = (disabled) =>
    document.querySelectorAll("button").forEach((each) => (each.disabled = disabled));
  button.addEventListener("click", async (event) => {
    if (event.detail > 1) return; // The second half of a double click.
    disableButtons(true);
    await action().catch((error) => report(error.message));
    disableButtons(false);
    button.focus({ preventScroll: true });
  });
}

async function runRush(card, checkout) {
  showFigures(card, null);
  const verdict = card.querySelector(".verdict");
  verdict.textContent = "The buyers are coming in…";
  const urls = await post(shop.openRush);
  const [failures, began] = [[], performance.now()];
  let outside = BUYERS;
  const door = async () => {
    while (outside-- > 0) await post(urls[checkout]).catch((error) => failures.push(error.message));
  };
  rush = { card, status: urls.status };
  await Promise.all(Array.from({ length: BUYERS_AT_ONCE }, door));
  rush = null;
  const seconds = ((performance.now() - began) / 1000).toFixed(1);
  const status = await ask(urls.status).catch(() => null);
  showFigures(card, status);
  const outcome = status ? explain(status, failures.length) : "The orders could not be counted.";
  const failed = failures.length ? ` ${plural(failures.length, "request")} failed: ${failures[0]}` : "";
  verdict.textContent = `${outcome} It took ${seconds} s.${failed}`;
}

function explain({ sold, supplied, stock, oversold }, failures) {
  const orders = `${plural(sold, "order")} for ${supplied} padlocks`;
  if (sold + stock > supplied) {
    const lost = `Buyers read the same stock and overwrote each other, so it still says ${stock}.`;
    return `${orders}: ${oversold || "none"} oversold. ${lost}`;
  }
  const turnedAway = plural(Math.max(BUYERS - sold - failures, 0), "buyer");
  return `${orders}: none oversold.${stock ? "" : ` Buyers took turns, and ${turnedAway} found it sold out.`}`;
}

for (const [id, checkout] of Object.entries({ unlocked: "unlocked_checkout", locked: "checkout" })) {
  const card = byId(id);
  const report = (text) => (card.querySelector(".verdict").textContent = `The rush did not start. ${text}`);
  showFigures(card, null);
  onClick(card.querySelector("button"), () => runRush(card, checkout), report);
}

onClick(byId("buy"), async () => {
  const { order } = await post(shop.checkout);
  say(order ? `Thank you. Your order number is ${order}.` : "Sorry, sold out.");
}, say);

onClick(byId("restock"), async () => {
  const { supplied } = await ask(shop.status);
  const { units } = await post(shop.restock);
  suppliedBeforeDelivery = supplied;
  say(`A task will add ${units} units once a Celery worker gets the lock.`, { stays: true });
}, say);

onClick(byId("start-over"), async () => {
  await post(shop.startOver);
  suppliedBeforeDelivery = null;
  say("The shelf is full again.");
}, say);

poll();
