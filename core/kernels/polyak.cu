struct Blend {
    Shape shape;
    Operand destination, source, master;
    f64 tau;
    const Fault *fault;
    const f64 *gate;
};

KERNEL(polyak_blend, Blend) {
    if ((a.fault && a.fault->kind != Fault::NONE) || (a.gate && *a.gate == 0)) return;
    const T taken = T(a.tau), kept = T(1 - a.tau);
    for_packs(a.shape, [&](Place at) {
        const Strip destination = a.destination.strip(a.shape, at.strip),
                    master = a.master.strip(a.shape, at.strip);
        const Pack<T> old = load_weights(destination, master, at),
                      fresh = a.source.strip(a.shape, at.strip).load(at.index, at.count);
        PACK_OF(mixed, a.tau == 1 || old.at[i] == fresh.at[i]
                           ? fresh.at[i]
                           : fresh.at[i] * taken + old.at[i] * kept);
        store_weights(destination, master, at, mixed);
    });
}
