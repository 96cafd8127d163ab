use super::*;

/// The offset of every position in row-major order, counted from the lowest.
fn offsets(shape: &[usize], strides: &[isize]) -> Vec<usize> {
    let mut offsets = vec![0];
    for (&len, &stride) in shape.iter().zip(strides) {
        offsets = offsets.iter().flat_map(|outer| (0..len as isize).map(move |index| outer + index * stride)).collect();
    }
    let lowest = offsets.iter().copied().min().unwrap_or(0);
    offsets.iter().map(|offset| (offset - lowest) as usize).collect()
}

#[test]
fn a_copy_moves_every_element_and_leaves_the_gaps_alone() {
    let cases: &[(&[usize], &[isize], &[isize])] = &[
        (&[], &[], &[]),
        (&[3, 0, 2], &[0, 2, 1], &[0, 2, 1]),
        (&[70_001], &[1], &[1]),
        (&[5, 3], &[4, 1], &[7, 1]),
        (&[3, 900, 37], &[37, 111, 1], &[36_000, 40, 1]),
        (&[3, 700], &[701, 1], &[800, 1]),
        (&[4, 33], &[0, 0], &[40, 1]),
        (&[9, 20], &[1, 0], &[20, 1]),
        (&[9, 20], &[-20, -1], &[41, 2]),
        (&[9, 20], &[20, 1], &[-1, -9]),
        (&[16, 32], &[1, 16], &[32, 1]),
        (&[261, 150], &[1, 263], &[151, 1]),
        (&[2, 3, 50, 41], &[6150, 2050, 41, 1], &[6150, 1, 123, 3]),
        (&[21, 5, 7, 3], &[105, 21, 3, 1], &[1, 441, 63, 21]),
        (&[2, 6, 1000], &[6000, 1, 6], &[6000, 1000, 1]),
    ];
    for &(shape, from, to) in cases {
        let (sources, targets) = (offsets(shape, from), offsets(shape, to));
        for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
            let size = dtype.size();
            let words = |offsets: &[usize]| offsets.iter().max().map_or(0, |last| last * size / 8) as u64 + 9;
            let input: Vec<u64> = (1..words(&sources)).map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
            let blank = vec![u64::MAX; words(&targets) as usize];
            let mut expected = blank.clone();
            for (source, target) in sources.iter().zip(&targets) {
                let element = &bytemuck::cast_slice::<_, u8>(&input)[source * size..][..size];
                bytemuck::cast_slice_mut(&mut expected)[target * size..][..size].copy_from_slice(element);
            }
            let first =
                |start, offsets: &[usize]| Address::of(start).offset((offsets.first().unwrap_or(&0) * size) as isize);
            for level in Level::available() {
                let mut output = blank.clone();
                let kernel =
                    prepare(level, Operand { dtype, shape, strides: from }, Operand { dtype, shape, strides: to });
                // SAFETY: both vectors cover every offset.
                unsafe { kernel.run(&[first(input.as_ptr(), &sources)], &[first(output.as_mut_ptr(), &targets)]) }
                    .unwrap();
                assert!(output == expected, "{shape:?} from {from:?} to {to:?}, {dtype:?} at {}", level.name());
            }
        }
    }
}
