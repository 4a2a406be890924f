const byId = (id) => document.getElementById(id);
const shop = byId("shop").dataset;

// A browser opens six connections to a host, and polling needs one of them.
const BUYERS_AT_ONCE = 5;
const POLL_MS = 200;

function say(text) {
  byId("message").textContent = text;
}

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

async function post(url) {
  const response = await fetch(url, { method: "POST", headers: { "X-CSRFToken": shop.csrf } });
  if (response.status === 409) throw new Error("The checkout is busy. Try again in a moment.");
  if (!response.ok && response.status !== 410) {
    throw new Error(`The shop answered ${response.status}.`);
  }
  return response.json();
}

const checkout = () => post(byId("locked").checked ? shop.checkout : shop.unlockedCheckout);

function show(status) {
  for (const figure of ["supplied", "stock", "sold", "oversold"]) {
    byId(figure).textContent = status[figure];
  }
  byId("oversold").classList.toggle("bad", status.oversold > 0);

  const stateOf = (unit) => (unit >= status.supplied ? "oversold" : unit < status.sold ? "sold" : "");
  const length = Math.max(status.supplied, status.sold);
  byId("units").replaceChildren(
    ...Array.from({ length }, (_, unit) => element("i", { className: stateOf(unit) })),
  );

  byId("no-locks").hidden = status.locks.length > 0;
  byId("locks").replaceChildren(
    ...status.locks.map((lock) => {
      const row = element("tr");
      for (const textContent of [lock.name, `process ${lock.process}`, lock.waiters]) {
        row.append(element("td", { textContent }));
      }
      return row;
    }),
  );
}

async function refresh() {
  const response = await fetch(shop.status, { cache: "no-store" });
  if (!response.ok) throw new Error(`The shop answered ${response.status}.`);
  const status = await response.json();
  show(status);
  return status;
}

function report(error) {
  say(error instanceof TypeError ? "The shop cannot be reached." : error.message);
}

async function poll() {
  if (!document.hidden) await refresh().catch(report);
  setTimeout(poll, POLL_MS);
}

function onClick(id, action) {
  const disableButtons = (disabled) =>
    document.querySelectorAll("button").forEach((button) => (button.disabled = disabled));
  byId(id).addEventListener("click", async () => {
    disableButtons(true);
    await action().then(say, report);
    disableButtons(false);
    byId(id).focus();
  });
}

onClick("buy", async () => {
  const { order } = await checkout();
  return order ? `Thank you. Your order number is ${order}.` : "Sorry, sold out.";
});

onClick("rush", async () => {
  const { stock } = await refresh();
  if (stock === 0) return "Nothing is left. Restock, or start over.";
  const buyers = 2 * stock;
  let outside = buyers;
  say(`${buyers} buyers are after ${stock} units…`);
  const door = async () => {
    while (outside-- > 0) await checkout();
  };
  await Promise.all(Array.from({ length: BUYERS_AT_ONCE }, door));
  const { sold, supplied, oversold } = await refresh();
  return `The rush is over: ${sold} orders for ${supplied} units, ${oversold || "none"} oversold.`;
});

onClick("restock", async () => {
  const { units } = await post(shop.restock);
  return `A task will add ${units} units once a Celery worker gets the lock.`;
});

onClick("start-over", async () => {
  await post(shop.startOver);
  return "The shelf is full again.";
});

poll();
