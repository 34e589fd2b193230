"""Asks the index how much of a request's prompt each pod holds."""

from dataclasses import dataclass

from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodFilter
from warmpod_indexer.tokens.tokenizers import GroupPrompts
from warmpod_router.live.membership import Membership
from warmpod_router.scheduling.messages import Submit


@dataclass
class PromptScorer:
    scorer: Scorer
    membership: Membership

    async def score(self, request: Submit, prompts: GroupPrompts, wanted: PodFilter) -> None:
        """Sets the request's scores. Each pod is scored with the tokens that it would see."""
        try:
            by_group = [
                await self.scorer.score(prompt, wanted.pods if pods is None else pods, wanted.limit, wanted.also)
                for prompt, pods in prompts
                if not prompt.estimated
            ]
        except ScorerUnavailable:
            return
        if len(by_group) > 1:
            by_group = [sorted((s for group in by_group for s in group), key=lambda score: -score.cached_tokens)]
        if by_group:
            request.scores = by_group[0]
            await self.membership.catch_up(request.scores)
