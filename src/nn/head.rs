//! What an encoder ends with, as its folder describes it.

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Head {
    #[default]
    None,
    /// It gives one row of logits for each text or image.
    Sample,
    /// It gives one for each token.
    Tokens,
}

/// What the folder's other files say about the model.
#[derive(Clone, Copy, Default)]
pub struct Surroundings {
    /// Whether the weights include a pooler, which a model without a head then keeps.
    pub has_pooler: bool,
    /// The height and width to which pictures are prepared.
    pub picture_size: Option<[usize; 2]>,
    pub sentences: Option<SentencePooling>,
}

#[derive(Clone, Copy)]
pub struct SentencePooling {
    /// Their results lie side by side.
    pub(super) modes: [Option<Mode>; 5],
    pub normalizes: bool,
    /// The values of an embedding that are kept, or 0 for all.
    pub(super) kept: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    First,
    Last,
    Max,
    Mean,
    /// The sum over the square root of the length.
    RootMean,
}
