"""`warmpod simulate`: the real policies, index, scheduler and block manager on a virtual clock."""
