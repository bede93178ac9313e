//! YAML as a tree that remembers where each node was written and what was typed.
//!
//! Overrides are applied to the tree before it is deserialised, and a scalar becomes a number only
//! where one is expected. So `007` and `no` stay text, and any later check can point at a line.

mod de;
mod node;
mod overrides;
mod parse;
mod values;

pub use node::Node;
