//! Which GPUs get which of a model's layers.

use std::ffi::CStr;

use super::device::{self, Device, DeviceMemory};
use super::weights::StoredWeight;
use super::{Error, GpuLayers, ModelOptions};

/// Weights leave an eighth of a GPU's free memory for sessions, up to this many bytes.
const RESERVE: u64 = 1 << 30;
/// llama.cpp does not allow more.
const MAX_BLOCKS: usize = 4096;

pub(super) struct Placement {
    /// How many of the last layers are on the devices, counting the output head. `u32::MAX` is all.
    pub layers: u32,
    /// Empty for no layers, since llama.cpp would send large batches to any GPU that is listed.
    pub devices: Vec<Device>,
    /// Each device's number of layers. If this is empty, llama.cpp divides them by free memory.
    pub shares: Vec<f32>,
}

impl Placement {
    pub fn choose(path: &CStr, options: &ModelOptions) -> Result<Self, Error> {
        let on = |layers, devices| Self { layers, devices, shares: Vec::new() };
        let wanted = match options.gpu_layers {
            GpuLayers::Count(count) => count,
            GpuLayers::Auto => u32::MAX,
        };
        let named = device::named(&options.devices)?;
        let is_named = !named.is_empty();
        let devices = if is_named || wanted == 0 { named } else { device::candidates() };
        match options.gpu_layers {
            GpuLayers::Count(0) => return Ok(on(0, Vec::new())),
            GpuLayers::Auto if devices.is_empty() => return Ok(on(0, devices)),
            GpuLayers::Count(_) if devices.is_empty() => return Err(device::missing("a GPU")),
            GpuLayers::Count(_) if is_named || devices.len() == 1 => return Ok(on(wanted, devices)),
            _ => {}
        }
        // Loading will say what is wrong with a file that cannot be read.
        let Some(WeightSizes { layers, .. }) = WeightSizes::read(path) else { return Ok(on(wanted, devices)) };
        let layers = &layers[layers.len().saturating_sub(wanted as usize)..];
        let rooms = Vec::from_iter(devices.iter().map(|device| room(device.memory())));

        let counts = divide(layers, &rooms, !is_named);
        let placed: usize = counts.iter().sum();
        if placed < layers.len() {
            if options.gpu_layers != GpuLayers::Auto {
                return Ok(on(wanted, devices));
            }
            tracing::warn!(
                "only {placed} of the model's {} layers fit the free GPU memory, so the rest run on the CPU",
                layers.len()
            );
        }
        // An MTP assistant reads its model's cache, which may be on any of these GPUs.
        let used = devices.into_iter().zip(counts).filter(|&(_, count)| count > 0 || options.mtp);
        let (devices, shares) = used.map(|(device, count)| (device, count as f32)).unzip();
        Ok(Self { layers: if placed < layers.len() { placed as u32 } else { wanted }, devices, shares })
    }
}

/// The bytes that weights may take. A device that does not report its memory is taken to have enough.
fn room(DeviceMemory { free, total }: DeviceMemory) -> u64 {
    if total == 0 { u64::MAX } else { free - (free / 8).min(RESERVE) }
}

/// How many of the last layers each device gets, given the bytes of each layer and each device's room.
fn divide(layers: &[u64], rooms: &[u64], prefers_one: bool) -> Vec<usize> {
    // Layers lie on the devices in order, so the last device gets the last layers.
    let fill = |room_of: &dyn Fn(usize) -> u64| {
        let (mut counts, mut rest) = (vec![0; rooms.len()], layers.iter().rev().peekable());
        for (device, count) in counts.iter_mut().enumerate().rev() {
            let mut room = room_of(device);
            while let Some(bytes) = rest.next_if(|&&bytes| bytes <= room) {
                (room, *count) = (room - bytes, *count + 1);
            }
        }
        counts
    };
    let roomiest = (0..rooms.len()).rev().max_by_key(|&device| rooms[device]);
    let alone = prefers_one.then(|| fill(&|device| if Some(device) == roomiest { rooms[device] } else { 0 }));
    // Shares in proportion to each device's room leave all of them memory for sessions. They grow until whole layers
    // fit.
    let [bytes, all_room] = [layers, rooms].map(|all| all.iter().map(|&it| it as f64).sum::<f64>());
    let part = |room: u64, percent: u32| room.min((room as f64 / all_room * bytes * f64::from(percent) / 100.0) as u64);
    let spread = (100..1000).map(|percent| fill(&|device| part(rooms[device], percent)));
    let is_whole = |counts: &Vec<usize>| counts.iter().sum::<usize>() == layers.len();
    alone.into_iter().chain(spread).find(is_whole).unwrap_or_else(|| fill(&|device| rooms[device]))
}

/// What a GGUF's header says of its weights.
struct WeightSizes {
    /// The bytes of each block, and last of the output head. The input's embeddings stay on the CPU.
    layers: Vec<u64>,
}

impl WeightSizes {
    /// Returns None if the header cannot be read.
    fn read(path: &CStr) -> Option<Self> {
        let listed = StoredWeight::list(path).ok()?;
        let is_tied = listed.iter().all(|weight| weight.name != "output.weight");
        let (mut layers, mut head) = (Vec::new(), 0);
        for StoredWeight { name, bytes, .. } in &listed {
            match name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok()) {
                Some(block @ ..MAX_BLOCKS) => {
                    layers.resize(layers.len().max(block + 1), 0);
                    layers[block] += bytes;
                }
                _ if name.ends_with("_embd.weight") && !(is_tied && name == "token_embd.weight") => {}
                _ => head += bytes,
            }
        }
        layers.push(head);
        Some(Self { layers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_go_to_one_gpu_if_they_fit_and_else_to_as_many_as_have_room() {
        let layers = [10, 10, 10, 10, 10, 10, 30];
        assert_eq!(divide(&layers, &[100, 100], true), [7, 0]);
        assert_eq!(divide(&layers, &[95, 100, 20], true), [0, 7, 0]);
        assert_eq!(divide(&layers, &[1000, 1000], false), [4, 3]);
        assert_eq!(divide(&layers, &[80, 40], true), [6, 1]);
        assert_eq!(divide(&layers, &[25, 45], true), [2, 2]);
        assert_eq!(divide(&layers, &[29], true), [0]);
    }
}
