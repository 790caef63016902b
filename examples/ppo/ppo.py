"""PPO on CartPole. One step plays a rollout, and then learns from it for a few passes."""

from collections import deque
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from expcore import Data, Run, Task, build


def network(outputs: int, width: int = 64) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class Agent(Task):
    goals = {"return": "max"}

    def __init__(self, episodes: int = 10) -> None:
        super().__init__()
        self.actor, self.critic, self.episodes = network(2), network(1), episodes

    def forward(self, observations: Tensor) -> Categorical:
        return Categorical(logits=self.actor(observations))

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.run.device)

    def validate(self) -> dict[str, float]:
        """Play greedily. The test has other starts than those that choose the weights."""
        env, total = gymnasium.make("CartPole-v1"), 0.0
        for episode in range(self.episodes):
            (observation, _), ended = env.reset(seed=episode + 1000 * (self.split == "test")), False
            while not ended:
                action = int(self.actor(self.tensor(observation)).argmax())
                observation, reward, fell, timed_out, _ = env.step(action)
                total, ended = total + float(reward), fell or timed_out
        return {"return": total / self.episodes}


class Games:
    """Plays in several environments, each of which starts again when its episode ends."""

    def __init__(self, count: int, seed: int) -> None:
        self.envs = [gymnasium.make("CartPole-v1") for _ in range(count)]
        self.observations = [
            env.reset(seed=10_000 + seed * count + n)[0].tolist() for n, env in enumerate(self.envs)
        ]
        self.scores, self.returns = [0.0] * count, deque[float](maxlen=20)

    def play(self, actions: list[int]) -> tuple[Any, ...]:
        """Return what each game has come to, with its reward, whether it is lost, and whether it is over."""
        results = []
        for n, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            observation, reward, fell, timed_out, _ = env.step(action)
            results.append((observation.tolist(), reward, fell, fell or timed_out))
            self.scores[n] += float(reward)
            if fell or timed_out:
                self.returns.append(self.scores[n])
                self.scores[n], observation = 0.0, env.reset()[0]
            self.observations[n] = observation.tolist()
        return tuple(zip(*results, strict=True))


@torch.no_grad()
def rollout(
    agent: Agent, games: Games, length: int, discount: float = 0.98, decay: float = 0.8
) -> list[Tensor]:
    """Return the observations, the actions, their log-probabilities, the advantages and the returns."""
    turns = []
    for _ in range(length):
        seen = agent.tensor(games.observations)
        actions = (policy := agent(seen)).sample()
        turns.append(
            (seen, actions, policy.log_prob(actions), *map(agent.tensor, games.play(actions.tolist())))
        )
    seen, actions, chances, following, rewards, lost, over = map(torch.stack, zip(*turns, strict=True))
    values = agent.critic(seen)[..., 0]
    advantages = rewards + discount * agent.critic(following)[..., 0] * (1 - lost) - values
    for turn in reversed(range(length - 1)):
        advantages[turn] += discount * decay * (1 - over[turn]) * advantages[turn + 1]
    return [part.flatten(0, 1) for part in (seen, actions, chances, advantages, advantages + values)]


def train(
    run: Run, agent: Agent, data: Data, envs: int = 8, length: int = 32, passes: int = 20, clip: float = 0.2
) -> None:
    optimizer, games = build(run.config.optimizer, agent.parameters()), Games(envs, run.seed)
    scheduler = build(run.config.scheduler, optimizer, total_iters=run.config.train.steps)
    run.track(optimizer=optimizer, scheduler=scheduler, games=games)
    for _ in run.steps(run.config.train.steps):
        seen, actions, chances, advantages, returns = rollout(agent, games, length)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(passes):
            ratios = (agent(seen).log_prob(actions) - chances).exp()
            gain = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()
            loss = 0.5 * (agent.critic(seen)[:, 0] - returns).square().mean() - gain
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), run.config.train.clip_norm)
            optimizer.step()
        scheduler.step()
        run.log_scalars({"train/loss": loss})
        if games.returns:
            run.log_scalars({"train/return": sum(games.returns) / len(games.returns)})
