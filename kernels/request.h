// What a caller asks for: token ids and a mask, read by the same rules as in the stock graph.
#pragma once

#include "chunk.h"

namespace assay {

struct Request {
    const int64_t *ids;  // [batch, length]
    const int64_t *mask; // [batch, mask_width]
    Size batch, length, mask_width;
    Size past_room;
    bool is_last_only; // whether logits are wanted for each row's last real token alone

    Size present_room() const { return most(past_room, mask_width); }
    Size logits_length() const { return is_last_only ? 1 : length; }
};

// A request's real tokens, row by row. Each row's are packed to the left in the cache.
class Tokens {
  public:
    // Nothing is written before all is checked. Then padding's logits are set to zero.
    [[nodiscard]] Error read(const Request &request, const Sizes &sizes, float *logits);

    const Token *first = nullptr, *end = nullptr;
    Size longest = 0;       // row, with its cache
    Size rotary_length = 0; // which chooses the rotary frequencies

  private:
    Buffer<Token> tokens_;
};

} // namespace assay
