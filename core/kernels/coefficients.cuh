// The host's `Coefficients`, where the formula stands.
struct Coefficients {
    f64 max_norm, coupled_decay, weight_keep;
    f64 first_decay, first_gain, second_decay, second_gain, second_scale, epsilon, step;
};
