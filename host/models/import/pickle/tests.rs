//! The samples come from tests/reference/make_pickles.py.

use std::io::Cursor;

use super::*;

const SAMPLES: [&[u8]; 2] = [
    include_bytes!("../../../../tests/fixtures/pickles/zip.bin"),
    include_bytes!("../../../../tests/fixtures/pickles/legacy.bin"),
];

/// A tensor's bytes in row-major order.
fn gather(file: &[u8], tensor: &PickledTensor) -> Vec<u8> {
    let mut elements = vec![0];
    for (&size, &stride) in tensor.shape.iter().zip(&tensor.strides) {
        elements = elements.iter().flat_map(|first| (0..size).map(move |index| first + index * stride)).collect();
    }
    let width = width(tensor.dtype) as usize;
    elements.iter().flat_map(|element| &file[tensor.offset as usize + element * width..][..width]).copied().collect()
}

#[test]
fn both_formats_give_what_safetensors_holds() {
    let expected = include_bytes!("../../../../tests/fixtures/pickles/expected.safetensors");
    let expected = safetensors::SafeTensors::deserialize(expected).unwrap();
    for file in SAMPLES {
        let tensors = read(Cursor::new(file)).unwrap();
        assert_eq!(tensors.len(), expected.len());
        for (name, tensor) in tensors {
            let view = expected.tensor(&name).unwrap();
            let found = (tensor.dtype, &tensor.shape[..], &gather(file, &tensor)[..]);
            assert_eq!(found, (view.dtype(), view.shape(), view.data()), "{name}");
        }
    }
}

#[test]
fn a_damaged_file_is_refused_or_stays_in_bounds() {
    for file in SAMPLES {
        for at in (0..file.len()).step_by(3) {
            assert!(read(Cursor::new(&file[..at])).is_err(), "cut at {at}");
            let mut changed = file.to_vec();
            changed[at] ^= [1, 0x80, 0x7f, 0xff][at % 4];
            for (_, tensor) in read(Cursor::new(&changed)).unwrap_or_default() {
                gather(&changed, &tensor);
            }
        }
    }
}

#[test]
fn what_is_more_than_a_state_dict_is_refused_by_name() {
    let header = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.";
    let deep = [&b")"[..], &vec![0x85; 3_000_000]].concat();
    let cases: [(&[u8], &str); 7] = [
        (b"cbuiltins\nprint\n)R.", "`builtins.print`"),
        (b"\x8c\x08argparse\x8c\x09Namespace\x93)\x81.", "`argparse.Namespace`"),
        (b"(ibuiltins\nprint\n.", "instruction 0x69"),
        (b"}U\x05epochK\x03s.].", "`epoch` is no tensor"),
        (b"].].", "no dictionary"),
        (b"X\xff\xff\xff\xff", "4294967295 bytes"),
        (&deep, "2000000 instructions"),
    ];
    for (pickle, cause) in cases {
        let result = read(Cursor::new([header, pickle].concat()));
        assert!(matches!(&result, Err(Fault::Foreign(found)) if found.contains(cause)), "{cause}: {result:?}");
    }
    let pointer = read(Cursor::new("version https://git-lfs.github.com/spec/v1\n"));
    assert!(matches!(pointer, Err(Fault::Damaged(cause)) if cause.contains("Git LFS")));
}

/// Python 2 writes an `OrderedDict` as a list of pairs, and has other instructions for text and integers.
#[test]
fn python_2_and_views_of_storages_are_read() {
    let file = [
        &b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.ccollections\nOrderedDict\n]](U\x01w"[..],
        b"ctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nByteStorage\nU\x01kU\x03cpu\x8a\x01\x04U\x01vK\x01K\x03\x87tQ",
        b"\x8a\x01\x01\x8a\x01\x02\x85\x8a\x01\x01\x85tRea\x85R.]U\x01ka.\x04\0\0\0\0\0\0\0abcd",
    ]
    .concat();
    assert_eq!(gather(&file, &read(Cursor::new(&file)).unwrap()[0].1), b"cd");
}
