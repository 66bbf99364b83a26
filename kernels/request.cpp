#include "request.h"

#include <cstring>

namespace assay {
namespace {

constexpr Size kMostTokens = 1 << 22;

// The new tokens' part of a row's mask, or null if they are all real. It is the last columns,
// except in a token step and in a mask as wide as the cache, which may have their ones at the
// front. There, a row that holds fewer tokens than it is given is a padded first prompt.
const int64_t *new_columns(const Request &request, const int64_t *mask, Size held) {
    if (request.length > 1 && request.mask_width != request.past_room)
        return mask + request.mask_width - request.length;
    return held < request.length ? mask : nullptr;
}

} // namespace

Error Tokens::read(const Request &request, const Sizes &sizes, float *logits) {
    const Size length = request.length, width = request.mask_width, vocabulary = sizes.vocabulary;
    if (request.batch < 1 || length < 1) return "input_ids is empty. Give each row a token.";
    if (width < length) return "attention_mask is narrower than input_ids. It must cover them.";
    if (request.batch * length > kMostTokens || request.present_room() > kMostTokens)
        return "a call or a row has over 4,194,304 tokens. Use fewer.";
    if (Error error = tokens_.allocate(request.batch * length)) return error;

    Token *next = tokens_.begin();
    bool is_pinned = width == request.past_room && width > length;
    for (Size row = 0; row < request.batch; row++) {
        const int64_t *mask = request.mask + row * width, *ids = request.ids + row * length;
        uint64_t bits = 0;
        Size held = 0;
        for (Size at = 0; at < width; at++) bits |= mask[at], held += mask[at] & 1;
        if (bits > 1) return "attention_mask holds a value other than 0 and 1.";
        if (held > sizes.context) return "a row has more tokens than the model's context.";
        is_pinned &= !mask[width - 1];
        longest = most(longest, held);

        const int64_t *is_real = new_columns(request, mask, held);
        Size position = held;
        for (Size at = 0; at < length; at++) position -= is_real ? is_real[at] : 1;
        if (position > request.past_room)
            return "attention_mask counts more cached tokens than past_key_values has slots.";
        for (Size at = 0; at < length; at++) {
            if (is_real && !is_real[at]) continue;
            if (ids[at] < 0 || ids[at] >= vocabulary)
                return "input_ids holds a token id outside the model's vocabulary.";
            const Size place = request.is_last_only ? row : row * length + at;
            const bool is_wanted = !request.is_last_only || position == held - 1;
            *next++ = {ids[at], row, position++, is_wanted ? logits + place * vocabulary : nullptr};
        }
    }
    first = tokens_.begin(), end = next;
    // A caller keeps one set of frequencies for a whole text through a mask with slots to spare.
    rotary_length = is_pinned ? width : longest;

    const auto clear_up_to = [&](float *stop) {
        std::memset(logits, 0, (stop - logits) * sizeof(float));
    };
    float *const stop = logits + request.batch * request.logits_length() * vocabulary;
    for (const Token *token = first; token != end; token++)
        if (token->logits) clear_up_to(token->logits), logits = token->logits + vocabulary;
    clear_up_to(stop);
    return nullptr;
}

} // namespace assay
