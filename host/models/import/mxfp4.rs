//! MXFP4 as gpt-oss is published: floats of four bits, in blocks that each have a power of two as their scale.

/// The values in a block.
pub(super) const BLOCK: usize = 32;

/// By a value's low three bits. Its fourth is the sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Decodes whole blocks. A byte of `packed` holds two values, the first in its low half.
pub(super) fn decode(packed: &[u8], scales: &[u8]) -> Vec<f32> {
    let mut values = Vec::with_capacity(2 * packed.len());
    for (block, &exponent) in packed.chunks(BLOCK / 2).zip(scales) {
        let scale = 2f64.powi(i32::from(exponent) - 127) as f32;
        let value = |bits: u8| MAGNITUDES[usize::from(bits & 7)] * if bits & 8 == 0 { scale } else { -scale };
        values.extend(block.iter().flat_map(|byte| [value(byte & 15), value(byte >> 4)]));
    }
    values
}
