// Keeps the lock pages up to date. They work without it.
"use strict";
{
    const INTERVAL = 2000;
    const TIMEOUT = 15000;

    const all = (selector) => [...document.querySelectorAll(selector)];
    const byId = (id) => document.getElementById(id);
    const rowKey = (node) => node.nodeName === "TR" && node.querySelector("[data-key]")?.dataset.key;
    const outline = (node) => `${node.cloneNode().outerHTML ?? node.nodeValue} ${rowKey(node)}`;
    const rowsOf = (page) => [...page.querySelectorAll("#dlock-locks tr")].filter(rowKey);
    let refreshedAt = new Date();
    let isSubmitting = false;

    // Changes only what differs, so that ticks, focus, selected text and a click under way survive.
    function morph(node, fresh) {
        if (node.isEqualNode(fresh)) {
            return;
        }
        const old = new Map([...node.childNodes].map((child) => [child, outline(child)]));
        const children = [...fresh.childNodes].map((child) => {
            const wanted = outline(child);
            for (const [kept, its] of old) {
                if (its === wanted) {
                    old.delete(kept);
                    morph(kept, child);
                    return kept;
                }
            }
            return child;
        });
        old.forEach((_, child) => child.remove());
        children.forEach((child, index) => {
            if (node.childNodes[index] !== child) {
                node.insertBefore(child, node.childNodes[index] ?? null);
            }
        });
    }

    // A row that is ticked or pointed at stays, and says that it is out of date.
    function keepChosenRows(page) {
        const [shown, fresh] = [rowsOf(document), new Map(rowsOf(page).map((row) => [rowKey(row), row]))];
        let previous = null;
        for (const row of shown) {
            if (!fresh.has(rowKey(row)) && row.matches(":hover, :has(.action-select:checked)")) {
                const copy = row.cloneNode(true);
                const note = copy.querySelector(".dlock-gone") ?? document.createElement("span");
                note.className = "dlock-badge dlock-gone";
                note.textContent = byId("dlock-selected").dataset.gone;
                copy.querySelector("[data-key]").parentNode.append(note);
                page.getElementById("dlock-only")?.remove();  // The operator has chosen another.
                previous ? previous.after(copy) : bodyFor(row, page).prepend(copy);
                fresh.set(rowKey(row), copy);
            }
            previous = fresh.get(rowKey(row)) ?? previous;
        }
    }

    // The fresh page's table for the row. If it has none any more, it gets an empty one.
    function bodyFor(row, page) {
        const part = row.closest("#dlock-locks > *");
        const same = [...page.getElementById("dlock-locks").children].find((each) => outline(each) === outline(part));
        if (same) {
            return same.querySelector("tbody");
        }
        const empty = part.cloneNode(true);
        empty.querySelector("tbody").replaceChildren();
        empty.querySelector("#dlock-only")?.remove();
        page.getElementById("dlock-locks").prepend(empty);
        return empty.querySelector("tbody");
    }

    // Scrolls so that the row under the pointer, or else the first in sight, does not move.
    function holdingStill(change) {
        const top = (row) => row.getBoundingClientRect().top;
        const inSight = rowsOf(document).filter((row) => top(row) >= 0);
        const before = [...all("#dlock-locks tr:hover"), ...inSight].map((row) => [row, top(row)]);
        change();
        const [anchor, was] = before.find(([row]) => row.isConnected) ?? [];
        for (let parent = anchor; parent; parent = parent.parentElement) {
            if (parent.scrollTop) {
                parent.scrollBy({top: top(anchor) - was, behavior: "instant"});
            }
        }
    }

    // Returns why the page could not be refreshed, or nothing.
    async function refresh() {
        const reasons = byId("dlock-stale").dataset;
        let response, page;
        try {
            const options = {headers: {"Dlock-Refresh": "1"}, signal: AbortSignal.timeout(TIMEOUT)};
            response = await fetch(location.href, {...options, redirect: "manual"});
            page = new DOMParser().parseFromString(await response.text(), "text/html");
        } catch {
            return reasons.offline;
        }
        if (!page.getElementById("dlock-locks")) {
            return response.status ? reasons.error.replace("{status}", response.status) : reasons.login;
        }
        const focused = document.activeElement;
        keepChosenRows(page);
        holdingStill(() => all("[data-live]").forEach((part) => morph(part, page.getElementById(part.id))));
        focused.focus({preventScroll: true});
        document.title = page.title;
        refreshedAt = new Date();
    }

    async function tick() {
        const started = performance.now();
        if (!document.hidden && !isSubmitting && byId("dlock-refresh").control.checked) {
            const [reason, notice] = [await refresh(), byId("dlock-stale")];
            const text = `${notice.dataset.text.replace("{time}", refreshedAt.toLocaleTimeString())} ${reason}`;
            setText(notice, reason ? text : "");
            notice.hidden = !reason;
            showSelection();
        }
        // A server that is struggling is asked less often.
        const took = performance.now() - started;
        setTimeout(tick, Math.min(Math.max(INTERVAL, 3 * took), TIMEOUT));
    }

    // Setting the same text again would make a screen reader repeat it.
    function setText(element, text) {
        if (element.textContent !== text) {
            element.textContent = text;
        }
    }

    function showSelection() {
        const boxes = all(".action-select");
        const count = boxes.filter((box) => box.checked).length;
        const counter = byId("dlock-selected");
        setText(counter, count ? counter.dataset.text.replace("{count}", count) : "");
        const canAct = byId("dlock-stale").hidden && (count || byId("dlock-only"));
        all("#dlock-actions button").forEach((button) => { button.disabled = !canAct; });
        for (const toggle of all("#action-toggle")) {
            toggle.checked = count === boxes.length;
            toggle.indeterminate = count > 0 && count < boxes.length;
        }
    }

    // Submits once, however often it is clicked, and with a CSRF token that is valid now.
    async function submit(event, tokenUrl) {
        event.preventDefault();
        if (isSubmitting) {
            return;
        }
        isSubmitting = true;
        const form = event.target;
        const options = {redirect: "manual", signal: AbortSignal.timeout(TIMEOUT)};
        const response = await fetch(tokenUrl, options).catch(() => null);
        if (response?.ok) {
            form.elements.csrfmiddlewaretoken.value = await response.text();
        } else if (response?.type === "opaqueredirect") {
            return location.assign(location.href);  // Which leads to the login page.
        }
        form.action = event.submitter?.getAttribute("formaction") ?? location.href;
        form.submit();
    }

    document.addEventListener("submit", (event) => {
        const source = event.submitter?.closest("[data-token]");
        if (source) {
            submit(event, source.dataset.token);
        }
    });
    window.addEventListener("pageshow", () => { isSubmitting = false; });

    document.addEventListener("DOMContentLoaded", () => {
        if (!byId("dlock-refresh")) {
            return;
        }
        byId("dlock-refresh").hidden = false;
        document.addEventListener("change", ({target}) => {
            if (target.id === "action-toggle") {
                all(".action-select").forEach((box) => { box.checked = target.checked; });
            }
            showSelection();
        });
        window.addEventListener("pageshow", showSelection);
        setTimeout(tick, INTERVAL);
    });
}
