//! The limits on a file. The decoder cannot report a lack of memory, and two bytes of a file can
//! become a struct of hundreds, so a file's fields are counted before it is decoded.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::base::{Result, check_free_memory, ensure, error};

/// The most that protobuf allows. Larger models keep their weights in external files.
pub const MAX_FILE_BYTES: u64 = i32::MAX as u64;
pub const OPSETS: std::ops::RangeInclusive<i64> = 1..=29;
/// Of subgraphs and calls of functions.
pub const MAX_NESTING: usize = 16;
/// Of the nodes that are read, with each call of a function expanded.
pub const MAX_EXPANDED_NODES: usize = 1 << 18;
const MAX_FIELDS: usize = 1 << 22;
/// More than any message of `proto` takes, in a list that may have doubled.
const FIELD_BYTES: usize = 512;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    /// A value's description, with the messages that nest in it.
    ValueInfo(u8),
}

#[derive(Default)]
struct Census {
    fields: usize,
    /// Of what the decoder copies.
    bytes: usize,
}

impl Census {
    fn count(&mut self, message: Message, mut bytes: &[u8], depth: usize) -> Result {
        use Message::*;
        ensure!(depth <= 3 * MAX_NESTING, Unsupported, "graphs nest more than {MAX_NESTING} deep");
        let damaged = || error!(Format, "the file is truncated or damaged");
        while !bytes.is_empty() {
            let (tag, wire) = decode_key(&mut bytes).map_err(|_| damaged())?;
            let len = match wire {
                WireType::Varint => decode_varint(&mut bytes).map(|_| 0).map_err(|_| damaged())?,
                WireType::LengthDelimited => decode_varint(&mut bytes).map_err(|_| damaged())?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => return Err(damaged()),
            };
            let field = bytes.split_off(..len as usize).ok_or_else(damaged)?;
            if wire != WireType::LengthDelimited {
                self.bytes += 16;
                continue;
            }
            self.fields += 1;
            ensure!(
                self.fields <= MAX_FIELDS,
                Unsupported,
                "the file has over {MAX_FIELDS} fields"
            );
            let inner = match (message, tag) {
                (Model, 7) | (Attribute, 6) => Graph,
                (Model, 25) => Function,
                (Graph, 1) | (Function, 7) => Node,
                (Node, 5) | (Function, 11) => Attribute,
                (Graph, 5) | (Attribute, 5) => Tensor,
                (Graph, 11 | 12) => ValueInfo(0),
                (ValueInfo(level @ (0 | 2)), 2) | (ValueInfo(level @ 1), 1) => ValueInfo(level + 1),
                _ => {
                    self.bytes += field.len()
                        * match (message, tag) {
                            (Tensor, 9) => 0,
                            // An integer of one byte becomes eight.
                            (Tensor, 1 | 5 | 7 | 11) | (Attribute, 8) => 16,
                            _ => 2,
                        };
                    continue;
                }
            };
            self.count(inner, field, depth + 1)?;
        }
        Ok(())
    }
}

/// Checks a file against the limits, and that there is memory to decode it.
pub fn check(file: &[u8]) -> Result {
    let mut census = Census::default();
    census.count(Message::Model, file, 0)?;
    check_free_memory(census.bytes + FIELD_BYTES * census.fields)
}
