//! Statistics of floats, computed from all values of a window's frame.

use crate::values::Cell;

pub(super) fn float_sum(values: &[&Cell<'_>]) -> f64 {
    values.iter().map(|value| value.float()).sum()
}

/// `lost` is the number of degrees of freedom that the mean takes.
pub(super) fn float_variance(values: &[&Cell<'_>], lost: usize) -> Cell<'static> {
    let mean = float_sum(values) / values.len() as f64;
    let squares: f64 = values.iter().map(|value| (value.float() - mean).powi(2)).sum();
    Cell::from((values.len() > lost).then(|| squares / (values.len() - lost) as f64))
}

/// The aggregate `name` of the pairs that have no NULL.
pub(super) fn of_pairs(name: &str, ys: &[Cell<'_>], xs: &[Cell<'_>]) -> Option<f64> {
    let pairs = xs.iter().zip(ys).filter(|(x, y)| !x.is_null() && !y.is_null());
    let (xs, ys): (Vec<_>, Vec<_>) = pairs.map(|(x, y)| (x.float(), y.float())).unzip();
    let count = Some(xs.len() as f64).filter(|&count| count > 0.0)?;
    // Measured from the first value, equal values have no spread at all.
    let mean = |all: &[f64]| all[0] + all.iter().map(|it| it - all[0]).sum::<f64>() / count;
    let spread = |one: &[f64], two: &[f64]| {
        let (first, second) = (mean(one), mean(two));
        one.iter().zip(two).map(|(one, two)| (one - first) * (two - second)).sum::<f64>()
    };
    let (xx, yy, xy) = (spread(&xs, &xs), spread(&ys, &ys), spread(&xs, &ys));
    match name {
        "regr_avgx" => Some(xs.iter().sum::<f64>() / count),
        "regr_avgy" => Some(ys.iter().sum::<f64>() / count),
        "regr_sxx" => Some(xx),
        "regr_syy" => Some(yy),
        "regr_sxy" => Some(xy),
        "covar_pop" => Some(xy / count),
        "covar_samp" => (count > 1.0).then(|| xy / (count - 1.0)),
        _ if xx == 0.0 => None,
        "regr_slope" => Some(xy / xx),
        "regr_intercept" => Some(mean(&ys) - mean(&xs) * xy / xx),
        "regr_r2" => Some(if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }),
        _ => (yy != 0.0).then(|| xy / (xx * yy).sqrt()),
    }
}
