// The kernels without ONNX Runtime, for a processor that is only emulated.
//
//   replay INSTRUCTION_SET PROGRAM WEIGHTS TOKENS COUNT...
//
// It feeds one row, so many tokens at a time. It writes the set's name on a line, then all logits.
#include <pthread.h>

#include <cstdio>

#include "forward.h"
#include "instruction_sets.h"

using namespace assay;

static void check(Error error) {
    if (!error) return;
    std::fprintf(stderr, "%s\n", error);
    std::exit(1);
}

template <class T> static void read(const char *path, Buffer<T> &buffer) {
    std::FILE *file = std::fopen(path, "rb");
    std::fseek(file, 0, SEEK_END);
    check(buffer.allocate(std::ftell(file) / sizeof(T)));
    std::rewind(file);
    std::fread(buffer.begin(), sizeof(T), buffer.size(), file);
    std::fclose(file);
}

static void *work(void *team) {
    static_cast<Team<Forward> *>(team)->work();
    return nullptr;
}

int main(int count, char **words) {
    const InstructionSet *set = instruction_set(words[1]);
    check(set ? nullptr : "this processor lacks that set");
    std::puts(set->name);

    Buffer<int64_t> steps, ids, mask;
    Buffer<uint8_t> weights;
    read(words[2], steps), read(words[3], weights), read(words[4], ids);
    Program program;
    check(program.read(steps.begin(), steps.size(), weights.begin(), weights.size()));

    const Sizes &sizes = program.sizes;
    const Size room = ids.size(), cached = sizes.layers * sizes.kv_heads * room * sizes.head_dim;
    Buffer<Half> keys, values;
    Buffer<float> logits;
    check(keys.allocate(cached)), check(values.allocate(cached)), check(mask.allocate(room));
    for (int64_t &one : mask) one = 1;

    for (Size past = 0, word = 5; word < count; word++) {
        const Size length = std::atol(words[word]);
        const Request request{&ids[past], mask.begin(), 1, length, past + length, room, false};
        Tokens tokens;
        Forward forward(program, *set->kernels);
        check(logits.allocate(length * sizes.vocabulary));
        check(tokens.read(request, sizes, logits.begin()));
        check(forward.prepare(tokens, {keys.begin(), values.begin(), room}));
        Team team(forward);
        pthread_t others[2];
        for (pthread_t &other : others) pthread_create(&other, nullptr, work, &team);
        work(&team);
        for (pthread_t other : others) pthread_join(other, nullptr);
        std::fwrite(logits.begin(), sizeof(float), logits.size(), stdout);
        past += length;
    }
}
