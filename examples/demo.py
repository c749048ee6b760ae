"""Credits two rollouts of query rewrites, through a private casi server."""

import casi

# What the shop's ranker scores each product, and what showing it is worth.
PRODUCTS = {
    "dome-tent": (9.0, 5.0),
    "tent-pegs": (8.0, 1.0),
    "circus-poster": (7.0, -2.0),
    "bivvy-bag": (6.0, 4.0),
    "tarp": (4.0, 2.0),
}
INDEX = {
    "lightweight tent": ["dome-tent", "tent-pegs"],
    "2-person tent": ["dome-tent"],
    "solo shelter": ["bivvy-bag", "tarp"],
    "big top": ["circus-poster", "tent-pegs"],
    "tnet": [],
}


def search(rewrite):
    keys = INDEX[rewrite]
    scores, values = [PRODUCTS[key][0] for key in keys], [PRODUCTS[key][1] for key in keys]
    return casi.Action(rewrite, keys=keys, rank_scores=scores, values=values)


def rollout(rewrites, advantage):
    return casi.Rollout([search(rewrite) for rewrite in rewrites], advantage=advantage)


def main():
    group = casi.Group(
        [
            rollout(["lightweight tent", "2-person tent", "solo shelter"], advantage=1.0),
            rollout(["lightweight tent", "big top", "tnet"], advantage=-1.0),
        ],
        query="tent for hiking",
        options=casi.Options(backend="pr_rerun", top_k=3),
    )
    with casi.Client.local() as client:
        (result,) = client.stream([group])
        again = client.assign(group)

    for sent, got in zip(group.rollouts, result.rollouts, strict=True):
        print(f"value {got.value:g}, rollout advantage {got.base_advantage:+g}")
        for action, credit, advantage in zip(
            sent.actions, got.credits, got.advantages, strict=True
        ):
            print(f"  {action.key:18} credit {credit:+.2f}  advantage {advantage:+.3f}")
    print(f"{result.evaluator_calls} evaluator calls, and {again.evaluator_calls} when sent again")


if __name__ == "__main__":
    main()
