"""The usual transformer block, which the families share."""

from torch import Tensor, nn

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.nn.attention import CausalAttention
from torchtitan_ext.nn.norm import add_and_normalize, normalize
from torchtitan_ext.nn.projection import project
from torchtitan_ext.nn.rope import rotate
from torchtitan_ext.nn.swiglu import swiglu


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.wq = nn.Linear(args.dim, args.n_heads * args.head_dim, bias=False)
        self.wk = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=False)
        self.wv = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=False)
        self.wo = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=False)
        self.attend = CausalAttention()

    def forward(self, x: Tensor, rope: Tensor, positions: Tensor | None) -> Tensor:
        # (batch, tokens, heads, head_dim). The heads are inferred, since tensor parallel leaves each rank fewer.
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)) for y in project(x, self.wq, self.wk, self.wv))
        q, k = rotate(q, rope), rotate(k, rope)
        return project(self.attend(q, k, v, positions).flatten(2), self.wo)[0]


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.w1 = nn.Linear(args.dim, args.ffn_dim, bias=False)
        self.w2 = nn.Linear(args.ffn_dim, args.dim, bias=False)
        self.w3 = nn.Linear(args.dim, args.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(swiglu(*project(x, self.w1, self.w3)), self.w2)[0]


class Block(nn.Module):
    per_token_modules = ("attention_norm",)  # these and `mlp` treat each token alone, so they can run in tiles

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args)
        self.ffn_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = FeedForward(args)

    def forward(self, x: Tensor, rope: Tensor, positions: Tensor | None) -> Tensor:
        if type(self).mlp is not Block.mlp or "mlp" in self.__dict__:  # replaced, as tiles do, so it must be called
            x = x + self.attention(normalize(x, self.attention_norm), rope, positions)
            return x + self.mlp(x)
        x, normed = add_and_normalize(x, None, self.attention_norm)
        x, normed = add_and_normalize(x, self.attention(normed, rope, positions), self.ffn_norm)
        return x + self.feed_forward(normed)

    def mlp(self, x: Tensor) -> Tensor:
        return self.feed_forward(normalize(x, self.ffn_norm))
