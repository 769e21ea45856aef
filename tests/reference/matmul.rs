use super::elementwise::broadcast;

pub fn transposed<T: Copy>(matrix: &[T], rows: usize, cols: usize) -> Vec<T> {
    (0..rows * cols).map(|index| matrix[index % rows * cols + index / rows]).collect()
}

/// `a b` of row-major matrices, in the arithmetic of `dot`.
pub fn product<T: Copy>(
    a: &[T],
    b: &[T],
    [m, k, n]: [usize; 3],
    dot: fn(&[T], &[T]) -> T,
) -> Vec<T> {
    let columns = transposed(b, k, n);
    (0..m * n).map(|index| dot(&a[index / n * k..][..k], &columns[index % n * k..][..k])).collect()
}

/// The products of a batch, given the leading axes of `a`, `b` and the result.
pub fn batched<T: Copy>(
    a: &[T],
    b: &[T],
    batches: [&[usize]; 3],
    [m, k, n]: [usize; 3],
    dot: fn(&[T], &[T]) -> T,
) -> Vec<T> {
    let pairs =
        broadcast(batches[0], batches[2]).into_iter().zip(broadcast(batches[1], batches[2]));
    pairs
        .flat_map(|(left, right)| product(&a[left * m * k..], &b[right * k * n..], [m, k, n], dot))
        .collect()
}
