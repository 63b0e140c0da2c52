"""A `StopGroup` of one rank, on a made-up clock."""


class OneRank:
    rank = 0

    def __init__(self):
        self.vote_channel, self.now = self, 0.0

    def post(self, vote):
        self.vote = vote

    def nudge(self):
        pass

    def read(self):
        return self.vote

    def all_gather(self, value):
        return [value]
