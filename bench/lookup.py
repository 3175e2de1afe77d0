"""Drafts on a task that repeats its input, and on one that does not: python bench/lookup.py MODEL.gguf [server flags]

Two servers take turns, one with --mtp 0 and one with the flags alone. Replies are greedy, and must be equal.
"""

import statistics
from pathlib import Path

from serving import call, make_parser, serve

PROGRAM = '''def summarise(orders, tax_rate=0.2):
    """Return the number of paid orders, their total, and the best customer."""
    totals = {}
    count = 0
    for order in orders:
        if order["status"] != "paid":
            continue
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        amount -= order.get("discount", 0)
        if amount < 0:
            raise ValueError(f"order {order['id']} has a negative amount")
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + amount * (1 + tax_rate)
        count += 1
    if not totals:
        return 0, 0.0, None
    best = max(totals, key=totals.get)
    return count, round(sum(totals.values()), 2), best
'''
TASKS = {
    "edit": f"Rename `count` to `paid` in this program. Reply with the code only.\n\n```python\n{PROGRAM}```",
    "story": "Write a long story about a lighthouse keeper who finds a letter.",
}


def ask(url: str, prompt: str, tokens: int) -> tuple[str, dict[str, float]]:
    """Return the reply and its timings. The prompt is read afresh, so that it rounds alike each time."""
    messages = [{"role": "user", "content": prompt}]
    reply = call(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=tokens, cache_prompt=False)
    message = reply["choices"][0]["message"]
    return (message.get("reasoning_content") or "") + (message["content"] or ""), reply["timings"]


def compare(task: str, urls: list[str], rounds: int, tokens: int) -> bool:
    """Print a row, and return whether all replies were equal."""
    replies = [[ask(url, TASKS[task], tokens) for url in urls] for _ in range(rounds)]
    plain, drafting = ([timings for _, timings in side] for side in zip(*replies, strict=True))
    off, on = (statistics.median(each["predicted_per_second"] for each in side) for side in (plain, drafting))
    count, drafted, kept = (
        sum(each[key] for each in drafting) for key in ("predicted_n", "draft_n", "draft_n_accepted")
    )
    equal = len({text for pair in replies for text, _ in pair}) == 1
    accepted = f"{kept / drafted:.1%}" if drafted else "-"
    speeds = f"{off:8.1f} {on:8.1f} {on / off:6.2f}"
    print(f"{task:6} {count / rounds:6.0f} {speeds} {drafted / rounds:8.0f} {accepted:>9} {equal!s:>6}", flush=True)
    return equal


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256, help="the most in a reply")
    args, flags = parser.parse_known_args()

    flags = ["-c", "2048", *flags]
    with serve(args.file, *flags, "--mtp", 0) as (plain, *_), serve(args.file, *flags) as (drafting, *_):
        print("task   tokens  --mtp 0   drafts  ratio  drafted  accepted  equal")
        equal = [compare(task, [plain, drafting], args.rounds, args.tokens) for task in TASKS]
    if not all(equal):
        raise SystemExit("the replies differ; with experts in RAM, add --deterministic")


if __name__ == "__main__":
    main()
