"""A second-price auction with slots and a reserve price, as an evaluator.

Each candidate is an advert, and its `value` is its bid for a click. Use it as a plug-in:

    casi assign examples/adverts.json --evaluator examples/auction.py:Auction

Or run it as a service of its own, and point the server at it:

    python examples/auction.py --port 50061 --reserve 0.5
    casi-server --evaluator grpc://127.0.0.1:50061 --backend pr_rerun
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

import casi
from casi.evaluators import PoolAnswer, serve


class Auction:
    """The highest bids take the slots, and each pays the next bid down, or the reserve."""

    version = "2027-01"
    uses_query = False  # so the same adverts are valued once, whatever was searched for
    uses_context = False

    def __init__(self, click_rates: Sequence[float] = (0.3, 0.15, 0.08), reserve: float = 0.5):
        self.click_rates = click_rates
        self.reserve = reserve

    def evaluate(self, pools: list[casi.Pool]) -> list[PoolAnswer]:
        return [self.revenue(pool) for pool in pools]

    def revenue(self, pool: casi.Pool) -> PoolAnswer:
        """What each winner is expected to pay.

        A runner-up sets a price and pays nothing, so only pr_rerun credits its action.
        """
        if pool.values is None:
            return ValueError("the auction needs each advert's bid as its value")
        bids = {
            key: bid
            for key, bid in zip(pool.keys, pool.values.tolist(), strict=True)
            if bid >= self.reserve
        }
        ranking = sorted(bids, key=bids.__getitem__, reverse=True)  # a tie goes by pool order
        prices = [bids[key] for key in ranking[1:]] + [self.reserve]
        slots = zip(ranking, prices, self.click_rates, strict=False)
        return {key: price * click_rate for key, price, click_rate in slots}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serves the auction through evaluator.proto.")
    parser.add_argument("--port", type=int, default=50061)
    parser.add_argument("--reserve", type=float, default=0.5)
    flags = parser.parse_args()
    serve(
        Auction,
        settings={"reserve": flags.reserve},
        port=flags.port,
        token=os.environ.get("CASI_EVALUATOR_TOKEN"),
    )
