//! The layers of a transformer, over sequences `[batch, positions, d_model]`.

use super::{Construct, Dense, Dropout, KvCache, LayerNorm, MultiheadAttention, Rotary};
use crate::{Cell, CellSettings, Tensor};

/// The settings and the parts that both layers have.
macro_rules! layer {
    ($(#[$doc:meta])* $name:ident, causal: $causal:literal, $last_norm:ident, [$($attention:ident)?], [$($norm:ident)?]) => {
        $(#[$doc])*
        #[derive(Cell, Clone, Debug)]
        #[must_use]
        pub struct $name {
            /// The attention of the sequence to itself.
            pub self_attn: MultiheadAttention,
            $(
                /// Its attention to the encoder's output.
                pub $attention: MultiheadAttention,
            )?
            /// The first layer of the feed-forward part.
            pub dense1: Dense,
            /// The second.
            pub dense2: Dense,
            /// The norm of the self-attention.
            pub norm1: LayerNorm,
            $(
                /// That of the attention to the encoder's output.
                pub $norm: LayerNorm,
            )?
            /// That of the feed-forward part.
            pub $last_norm: LayerNorm,
            dropout: Dropout,
            activation: fn(&Tensor) -> Tensor,
            norm_first: bool,
            settings: CellSettings,
        }

        impl $name {
            /// With ReLU, a dropout of 0.1, and norms that come after each sum and have an epsilon of 1e-5.
            #[track_caller]
            pub fn new(d_model: usize, nhead: usize, dim_feedforward: usize) -> Self {
                let layer = Self {
                    self_attn: MultiheadAttention::new(d_model, nhead).causal($causal),
                    $($attention: MultiheadAttention::new(d_model, nhead),)?
                    dense1: Dense::new(d_model, dim_feedforward),
                    dense2: Dense::new(dim_feedforward, d_model),
                    norm1: LayerNorm::new(d_model),
                    $($norm: LayerNorm::new(d_model),)?
                    $last_norm: LayerNorm::new(d_model),
                    dropout: Dropout::new(0.0),
                    activation: Tensor::relu,
                    norm_first: false,
                    settings: CellSettings::new(),
                };
                layer.dropout(0.1).layer_norm_eps(1e-5)
            }

            /// The probability of dropping attention weights, hidden features, and what each part adds.
            pub fn dropout(self, p: f64) -> Self {
                Self {
                    self_attn: self.self_attn.dropout(p),
                    $($attention: self.$attention.dropout(p),)?
                    dropout: Dropout::new(p),
                    settings: self.settings.fork(),
                    ..self
                }
            }

            /// The function between the two dense layers, such as [`Tensor::gelu`].
            pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
                Self { activation, settings: self.settings.fork(), ..self }
            }

            /// Normalises the input of each part, in the place of each sum.
            pub fn norm_first(self, norm_first: bool) -> Self {
                Self { norm_first, settings: self.settings.fork(), ..self }
            }

            /// The epsilon of the norms.
            pub fn layer_norm_eps(self, epsilon: f64) -> Self {
                Self {
                    norm1: self.norm1.epsilon(epsilon),
                    $($norm: self.$norm.epsilon(epsilon),)?
                    $last_norm: self.$last_norm.epsilon(epsilon),
                    settings: self.settings.fork(),
                    ..self
                }
            }

            /// Lets each position see only itself and those before it.
            pub fn causal(self, causal: bool) -> Self {
                Self { self_attn: self.self_attn.causal(causal), settings: self.settings.fork(), ..self }
            }

            /// Gives the self-attention rotary positions.
            pub fn rotary(self, rotary: Rotary) -> Self {
                Self { self_attn: self.self_attn.rotary(rotary), settings: self.settings.fork(), ..self }
            }

            #[track_caller]
            fn before(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
                if self.norm_first { norm.call(x) } else { x.clone() }
            }

            #[track_caller]
            fn after(&self, norm: &LayerNorm, x: &Tensor, change: &Tensor) -> Tensor {
                let sum = x + self.dropout.call(change);
                if self.norm_first { sum } else { norm.call(&sum) }
            }

            #[track_caller]
            fn attend(&self, x: &Tensor, mask: Option<&Tensor>) -> Tensor {
                let seen = self.before(&self.norm1, x);
                let mixed = if mask.is_some() { self.self_attn.attend(&seen, &seen, &seen, mask) } else { self.self_attn.call(&seen) };
                self.after(&self.norm1, x, &mixed)
            }

            #[track_caller]
            fn attend_cached(&self, x: &Tensor, cache: &KvCache) -> (Tensor, KvCache) {
                let (mixed, cache) = self.self_attn.attend_cached(&self.before(&self.norm1, x), cache);
                (self.after(&self.norm1, x, &mixed), cache)
            }

            #[track_caller]
            fn feed_forward(&self, x: &Tensor) -> Tensor {
                let hidden = (self.activation)(&self.dense1.call(&self.before(&self.$last_norm, x)));
                self.after(&self.$last_norm, x, &self.dense2.call(&self.dropout.call(&hidden)))
            }
        }
    };
}

layer! {
    /// Self-attention and then two dense layers, each with a residual sum and a norm. Made causal, it is a block of a
    /// decoder-only model. Masks are as in [`MultiheadAttention::attend`].
    TransformerEncoderLayer, causal: false, norm2, [], []
}

layer! {
    /// As [`TransformerEncoderLayer`], with attention to the encoder's output in between. It is causal unless told
    /// otherwise, and its `call` takes `(target, memory)`.
    TransformerDecoderLayer, causal: true, norm3, [multihead_attn], [norm2]
}

impl TransformerEncoderLayer {
    /// The layer under a mask.
    #[track_caller]
    pub fn encode(&self, x: &Tensor, mask: Option<&Tensor>) -> Tensor {
        self.feed_forward(&self.attend(x, mask))
    }

    /// The layer for the next positions, as in [`MultiheadAttention::attend_cached`].
    #[track_caller]
    pub fn encode_cached(&self, x: &Tensor, cache: &KvCache) -> (Tensor, KvCache) {
        let (x, cache) = self.attend_cached(x, cache);
        (self.feed_forward(&x), cache)
    }
}

impl Construct for TransformerEncoderLayer {
    #[track_caller]
    fn construct(&self, x: &Tensor) -> Tensor {
        self.encode(x, None)
    }
}

impl TransformerDecoderLayer {
    /// The layer under a mask for each attention.
    #[track_caller]
    pub fn decode(
        &self,
        target: &Tensor,
        memory: &Tensor,
        target_mask: Option<&Tensor>,
        memory_mask: Option<&Tensor>,
    ) -> Tensor {
        self.consult(&self.attend(target, target_mask), memory, memory_mask)
    }

    /// The layer for the next positions, as in [`MultiheadAttention::attend_cached`].
    #[track_caller]
    pub fn decode_cached(
        &self,
        target: &Tensor,
        memory: &Tensor,
        memory_mask: Option<&Tensor>,
        cache: &KvCache,
    ) -> (Tensor, KvCache) {
        let (x, cache) = self.attend_cached(target, cache);
        (self.consult(&x, memory, memory_mask), cache)
    }

    #[track_caller]
    fn consult(&self, x: &Tensor, memory: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let mixed = self.multihead_attn.attend(&self.before(&self.norm2, x), memory, memory, mask);
        self.feed_forward(&self.after(&self.norm2, x, &mixed))
    }
}

impl Construct<(Tensor, Tensor)> for TransformerDecoderLayer {
    #[track_caller]
    fn construct(&self, (target, memory): &(Tensor, Tensor)) -> Tensor {
        self.decode(target, memory, None, None)
    }
}
