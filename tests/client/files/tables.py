"""What the tests of frames and of table files share."""

import random

import casi
from casi.files import group_to_json


def some_groups(seed, count=12):
    """Groups that use every field, each part in the order that a table gives."""
    rng = random.Random(seed)

    def action(index):
        keys = rng.sample(["007", "7", "NA", "é", 'a,"b"', "d\t1", "d;2"], rng.randint(0, 4))
        label, turn = f"search {index % 2 + 9}", index // 2
        if not keys:
            return casi.Action(label, turn=turn)
        scores = sorted((rng.uniform(-1, 1) for _ in keys), reverse=True)
        values = [len(key) / 2 - 1 for key in keys]
        texts = [None if key == "7" else f" about\n{key} " for key in keys]
        payloads = [key.encode() for key in keys]
        return casi.Action(label, keys, scores, values, texts, payloads, turn=turn)

    def rollout():
        actions = [action(index) for index in range(rng.randint(0, 5))]
        context = {"user": rng.choice("ab")}
        return casi.Rollout(actions, rng.random(), reward=rng.choice([None, 1.0]), context=context)

    return [
        casi.Group([rollout() for _ in range(rng.randint(1, 11))], id=f"q{i}", query=f"why {i}?")
        for i in range(count)
    ]


def shuffled_rows(groups, seed=0):
    rows = []
    for group in groups:
        for index, rollout in enumerate(group.rollouts):
            shared = {"group": group.id, "query": group.query, "rollout": index, **rollout.context}
            shared |= {"advantage": rollout.advantage, "reward": rollout.reward}
            for action in rollout.actions or [casi.Action(None)]:
                row = shared | {"action": action.key, "turn": action.turn}
                for i in range(max(len(action.keys), 1)):
                    cells = {
                        name: getattr(action, f"{name}s")[i] if action.keys else None
                        for name in ("key", "rank_score", "value", "text", "payload")
                    }
                    rows.append(row | cells)
    random.Random(seed).shuffle(rows)
    return rows


def as_json(groups):
    return [group_to_json(group) for group in groups]
