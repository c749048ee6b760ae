class Auction:
    """Pays each pool's two best candidates their values, and fails when the query asks it to."""

    version = "1"

    def evaluate(self, pools):
        return [
            RuntimeError("asked to fail")
            if pool.query == "fail"
            else dict(zip(pool.keys[:2], map(float, pool.values[:2]), strict=True))
            for pool in pools
        ]
