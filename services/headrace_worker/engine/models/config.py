"""Models, as far as the kernels need to know them."""

from msgspec import Struct


class LlamaShape(Struct, frozen=True, kw_only=True):
    """Biases, per-head norms and tied embeddings are seen from which tensors the checkpoint has."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    windows: tuple[int, ...]  # for each layer, how many positions a token sees, itself included; 0 for all
    inv_freq: tuple[float, ...]  # the rotary frequencies, head_dim / 2 of them
    rope_scale: float = 1.0  # multiplies the cosines and sines
    tied: bool = False  # the output layer is the embedding
    headless: bool = False  # it has no output layer, and its last hidden states take the place of logits

    @property
    def logits(self) -> int:
        return self.hidden if self.headless else self.vocab_size


class EncoderShape(Struct, frozen=True, kw_only=True):
    hidden: int
    intermediate: int
    heads: int
    layers: int
    norm_eps: float

    @property
    def attention(self) -> LlamaShape:
        """One layer that rotates by no angle. All layers take turns in its pages."""
        head_dim = self.hidden // self.heads
        return LlamaShape(
            hidden=self.hidden,
            intermediate=self.intermediate,
            heads=self.heads,
            kv_heads=self.heads,
            head_dim=head_dim,
            vocab_size=0,
            norm_eps=self.norm_eps,
            windows=(0,),
            inv_freq=(0.0,) * (head_dim // 2),
        )


class BertShape(EncoderShape, frozen=True, kw_only=True):
    vocab_size: int
    positions: int  # rows of that table, like the next
    types: int
    takes_types: bool  # a pair's second text has the token type 1
    padding: int | None  # the token after whose id RoBERTa's positions start


class VisionShape(EncoderShape, frozen=True, kw_only=True):
    """The vision tower of the Idefics3 family."""

    patch: int  # pixels along a patch
    side: int  # patches along a tile
    merge: int  # patches along the square that makes one token
    text_hidden: int
    positions: tuple[int, ...]  # each patch's row of the position table
    mean: tuple[float, ...]  # of each channel's levels, from 0 to 255, like the next
    spread: tuple[float, ...]
