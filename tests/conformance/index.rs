use crate::copy::expect_same_elements;
use crate::prelude::*;

const TABLE_ROWS: usize = 11;

fn check_gather(case: &Case) {
    // The case's shape is that of the output, of which the indices take each possible part.
    for split in 0..=case.shape.len() {
        let (picks, row) = case.shape.split_at(split);
        if row.len() == 8 {
            continue;
        }
        let table = case.random(case.dtype, &[&[TABLE_ROWS], row].concat(), case.layouts[0]);
        let index_dtype = INTEGERS[case.random_word() as usize % INTEGERS.len()];
        let (indices, out) = (
            case.uniform(index_dtype, picks, case.layouts[1], 0.0, TABLE_ROWS as f64),
            case.output(),
        );
        ok(px_gather_rows(case.handle, table.arg(), indices.arg(), out.arg()));
        let (elements, len) = (table.bits(), row.iter().product());
        let rows: Vec<_> = indices
            .integers()
            .into_iter()
            .map(|index| &elements[index as usize * len..][..len])
            .collect();
        expect_same_elements(&out, &rows.concat());
    }
}

#[test]
fn gather_rows() {
    for_cases(DTYPES, SHAPES, &check_gather);
    for_large_cases(&[F32, U8, F64], &[&[1801, 67], &[9, 14_001]], &check_gather);
}

#[test]
fn an_index_out_of_range_is_a_data_fault() {
    for_cases(INTEGERS, &[&[3, 4]], &|case| {
        let (table, out) =
            (case.random(F32, &[TABLE_ROWS, 4], Packed), case.output_of(F32, case.shape));
        let beyond_32_bits = if case.dtype.size() == 8 { 1 << 32 } else { 100 };
        for bad in [-1, TABLE_ROWS as i128, case.dtype.range().1, beyond_32_bits] {
            let indices = case.integers(case.dtype, &[3], case.layouts[1], &[0, 1, bad]);
            case.expect_data_fault(
                px_gather_rows(case.handle, table.arg(), indices.arg(), out.arg()),
                &["gather"],
            );
            assert_eq!(out.bits().len(), 12, "reading checks the guards");
        }
    });
}
